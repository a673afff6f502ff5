#pragma once

#include <string>

#include "absl/strings/str_cat.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// For example, "the backward of aten::silu in model.layers.0.mlp (model.py:12)".
inline std::string OperatorText(const v1::Difference::Operator& op) {
  using Operator = v1::Difference::Operator;
  return absl::StrCat(op.pass() == Operator::BACKWARD    ? "the backward of "
                      : op.pass() == Operator::RECOMPUTE ? "the recomputation of "
                                                         : "",
                      op.name(), op.module().empty() ? "" : " in ", op.module(),
                      op.source().empty() ? "" : " (" + op.source() + ")");
}

}  // namespace lockstep
