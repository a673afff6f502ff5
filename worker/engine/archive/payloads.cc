#include "worker/engine/archive/payloads.h"

#include <ATen/ops/empty.h>
#include <c10/core/Contiguity.h>

#include "common/status.h"
#include "worker/engine/archive/types.h"
#include "worker/engine/files/array.h"

namespace lockstep {
namespace {

constexpr size_t kMaxDims = 64;
// A stride of 0 lets few bytes stand for many elements.
constexpr double kMaxUnbackedElements = 1 << 28;
constexpr double kMaxTensorElements = 0x1p40;
std::vector<int64_t> Integers(const Json& list) {
  std::vector<int64_t> numbers;
  for (const Json& item : list) numbers.push_back(item.at("as_int"));
  return numbers;
}

// Counts the elements of the storage that a view spans, in floating point, which cannot overflow.
double Span(at::IntArrayRef shape, at::IntArrayRef strides) {
  double span = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) return 0;
    span += static_cast<double>(shape[dim] - 1) * static_cast<double>(strides[dim]);
  }
  return span;
}

// Counts the elements as if no dim were empty.
double ElementsIfFull(const Payload& payload) {
  double elements = 1;
  for (const int64_t size : payload.shape)
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  return elements;
}

absl::StatusOr<at::Tensor> ReadStorage(const Zip& zip, const Payload& payload, int64_t first,
                                       int64_t count) {
  at::Tensor values = at::empty({count}, payload.dtype == at::kBool ? at::kByte : payload.dtype);
  const int64_t size = values.element_size();
  RETURN_IF_ERROR(
      zip.ReadAt(payload.entry, (payload.offset + first) * size, count * size, values.data_ptr()));
  return values.to(payload.dtype);
}

}  // namespace

absl::StatusOr<Payload> ReadPayload(const std::string& folder, const Json& record) {
  if (record.at("use_pickle") != false) {
    return BadInput("it is a pickle, which is never read; export plain tensors, not subclasses");
  }
  const Json& meta = record.at("tensor_meta");
  constexpr int kStrided = 7;
  if (meta.at("layout") != kStrided) return BadInput("it is sparse; export dense tensors");
  Payload payload = {.entry = folder + record.at("path_name").get<std::string>(),
                     .shape = Integers(meta.at("sizes")),
                     .strides = Integers(meta.at("strides")),
                     .offset = meta.at("storage_offset").at("as_int"),
                     .requires_grad = meta.at("requires_grad")};
  ASSIGN_OR_RETURN(payload.dtype, ReadScalarType(meta.at("dtype")));
  const auto is_negative = [](int64_t number) { return number < 0; };
  if (payload.shape.size() != payload.strides.size() || payload.shape.size() > kMaxDims ||
      payload.offset < 0 || std::ranges::any_of(payload.shape, is_negative) ||
      std::ranges::any_of(payload.strides, is_negative)) {
    return BadInput("its sizes or strides are damaged");
  }
  if (ElementsIfFull(payload) > kMaxTensorElements)
    return BadInput("it has more than 2^40 elements");
  return payload;
}

absl::Status CheckPresent(const Zip& zip, const Payload& payload) {
  ASSIGN_OR_RETURN(const int64_t bytes, zip.Size(payload.entry));
  const int64_t whole_elements = bytes / static_cast<int64_t>(c10::elementSize(payload.dtype));
  const auto present = static_cast<double>(whole_elements);
  const double span = Span(payload.shape, payload.strides);
  if ((span > 0 && static_cast<double>(payload.offset) + span > present) ||
      ElementsIfFull(payload) > std::max(present, kMaxUnbackedElements)) {
    return BadInput("its shape needs more than the ", bytes, " bytes in ", payload.entry,
                    bytes == 0 ? "; export a model on the meta device with lockstep.export" : "");
  }
  return absl::OkStatus();
}

std::vector<Extent> ExtentsOf(const Zip& zip, const Payload& payload) {
  const int64_t elements = c10::multiply_integers(payload.shape);
  const absl::StatusOr<std::string> dtype = DtypeName(payload.dtype);
  const absl::StatusOr<int64_t> start = zip.OffsetOf(payload.entry);
  if (!dtype.ok() || !start.ok() || elements == 0 ||
      !c10::_compute_contiguous<int64_t>(payload.shape, payload.strides, elements))
    return {};
  return {{"", "", {*dtype, payload.shape, *start + payload.offset * ElementBytes(*dtype)}}};
}

ElementReader ReaderOf(Zip zip, Payload payload) {
  return [zip = std::move(zip), payload = std::move(payload)](
             int64_t first, int64_t count) -> absl::StatusOr<at::Tensor> {
    const int64_t elements = c10::multiply_integers(payload.shape);
    if (c10::_compute_contiguous<int64_t>(payload.shape, payload.strides, elements)) {
      return ReadStorage(zip, payload, first, count);
    }
    // Read only the indices of dim 0 that the range touches.
    const int64_t row = elements / payload.shape[0];
    std::vector<int64_t> shape = payload.shape;
    shape[0] = (first + count - 1) / row + 1 - first / row;
    ASSIGN_OR_RETURN(const at::Tensor storage,
                     ReadStorage(zip, payload, first / row * payload.strides[0],
                                 static_cast<int64_t>(Span(shape, payload.strides))));
    return storage.as_strided(shape, payload.strides).reshape(-1).narrow(0, first % row, count);
  };
}

}  // namespace lockstep
