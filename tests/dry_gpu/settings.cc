#include "tests/dry_gpu/settings.h"

#include <unistd.h>

#include <cstdlib>
#include <format>
#include <fstream>
#include <iostream>
#include <sstream>

namespace lockstep::dry_gpu {
namespace {

template <typename Value>
void Read(const char* name, Value& value) {
  const char* text = std::getenv(name);
  if (text == nullptr) return;
  if constexpr (std::is_same_v<Value, std::string>) {
    value = text;
  } else {
    value = static_cast<Value>(std::stoll(text));
  }
}

Settings ReadAll() {
  Settings read;
  Read("DRY_GPU_FOLDER", read.folder);
  Read("DRY_GPU_COUNT", read.count);
  Read("DRY_GPU_MIB", read.mib);
  Read("DRY_GPU_WORKSPACE_MIB", read.workspace_mib);
  Read("DRY_GPU_PATIENCE", read.patience);
  Read("DRY_GPU_FAULT", read.fault);
  Read("DRY_GPU_FAULT_STEP", read.fault_step);
  Read("DRY_GPU_FAULT_HOST", read.fault_host);
  Read("DRY_GPU_WATCH", read.watch);
  Read("NCCL_HOSTID", read.host);
  if (read.folder.empty()) {
    std::cerr << "dry GPU: set DRY_GPU_FOLDER to an empty folder\n";
    _exit(2);
  }
  return read;
}

}  // namespace

const Settings& settings() {
  // LibTorch calls CUDA from its destructors, so nothing here is ever destroyed.
  static const Settings& kSettings = *new Settings(ReadAll());
  return kSettings;
}

void Append(const std::string& name, const std::string& line) {
  std::ofstream(settings().folder + "/" + name, std::ios::app) << line + "\n";
}

void Find(std::string_view kind, std::string_view text) {
  const std::string line = std::format("{}: {}{}{}", kind, text,
                                       *CurrentOperator() == 0 ? "" : ", in ", CurrentOperator());
  Append("findings", line);
  std::cerr << "dry GPU: " + line + "\n";
  _exit(70);
}

const char*& CurrentOperator() {
  thread_local const char* name = "";
  return name;
}

}  // namespace lockstep::dry_gpu
