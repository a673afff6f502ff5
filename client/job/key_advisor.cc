#include "client/job/key_advisor.h"

#include <deque>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/job/foreign_keys.h"
#include "common/spelling.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {
namespace {

using google::protobuf::Descriptor;

// Returns the paths of the fields named `key` below `root`, reaching each type by its shortest
// path.
std::vector<std::string> PathsOfKey(const std::string& key, const Descriptor& root) {
  std::vector<std::string> paths;
  std::set<const Descriptor*> seen = {&root};
  for (std::deque<std::pair<const Descriptor*, std::string>> queue = {{&root, ""}}; !queue.empty();
       queue.pop_front()) {
    const auto& [type, prefix] = queue.front();
    for (int i = 0; i < type->field_count(); ++i) {
      const google::protobuf::FieldDescriptor& field = *type->field(i);
      if (field.name() == key) paths.push_back(prefix.empty() ? key + " at the top" : prefix + key);
      const Descriptor* nested = field.message_type();
      if (nested == nullptr || field.is_map() || nested->file() != root.file()) continue;
      if (!seen.insert(nested).second) continue;
      queue.emplace_back(nested,
                         absl::StrCat(prefix, field.name(), field.is_repeated() ? "[i]." : "."));
    }
  }
  return paths;
}

}  // namespace

std::string KeyAdvisor::Advise(const std::string& key, const Descriptor& type) {
  constexpr size_t kMostPlaces = 3;
  if (type.field_count() == 0) return "nothing can be set here";
  if (&root_ == v1::JobSpec::descriptor()) {
    if (const std::optional<std::string> advice = AdviceForForeignKey(key)) return *advice;
  }
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
  const std::vector<std::string> paths = PathsOfKey(key, root_);
  const std::optional<std::string> match = CloseMatch(key, names);
  std::vector<std::string> guesses;
  if (match) guesses.push_back(*match);
  if (paths.size() <= kMostPlaces) guesses.insert(guesses.end(), paths.begin(), paths.end());
  if (!guesses.empty()) return absl::StrCat("did you mean ", absl::StrJoin(guesses, " or "), "?");
  return listed_.insert(&type).second ? "the keys here are " + absl::StrJoin(names, ", ") : "";
}

}  // namespace lockstep
