#pragma once

#include <set>
#include <string>

#include "google/protobuf/descriptor.h"

namespace lockstep {

// Says what to write in place of the unknown keys of one file.
class KeyAdvisor {
 public:
  // `root` is the type of the whole file.
  explicit KeyAdvisor(const google::protobuf::Descriptor& root) : root_(root) {}

  // Returns advice for a key that `type` lacks: our field for a name of Transformers', the right
  // spelling, or the key's right place. Failing those it lists the keys of `type`, but only once,
  // and afterwards returns "".
  std::string Advise(const std::string& key, const google::protobuf::Descriptor& type);

 private:
  const google::protobuf::Descriptor& root_;
  std::set<const google::protobuf::Descriptor*> listed_;
};

}  // namespace lockstep
