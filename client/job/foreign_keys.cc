#include "client/job/foreign_keys.h"

#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include "client/foreign_keys_yaml.h"

namespace lockstep {

std::optional<std::string> AdviceForForeignKey(std::string_view key) {
  static const YAML::Node kEntries = YAML::Load(kForeignKeysYaml);
  const std::string text(key);
  for (const YAML::Node& entry : kEntries) {
    for (const YAML::Node& name : entry["names"]) {
      if (fnmatch(name.Scalar().c_str(), text.c_str(), 0) == 0) return entry["advice"].Scalar();
    }
  }
  return std::nullopt;
}

}  // namespace lockstep
