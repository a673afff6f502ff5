#include "worker/engine/observe/layer_tracker.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>

#include "worker/engine/device/device.h"

namespace lockstep {
namespace {

using Profile = v1::MemoryProfile;
using Tensors = std::vector<at::Tensor>;

const at::Tensor* TensorAt(const Values& values, ValueId id) {
  return values[id].isTensor() && values[id].toTensor().defined() ? &values[id].toTensor()
                                                                  : nullptr;
}

void RecordMemory(at::Device device, Profile::Record& record) {
  const MemoryUse use = CurrentMemory(device);
  record.set_allocated_bytes(use.tensor_bytes);
  record.set_reserved_bytes(use.total_bytes);
}

}  // namespace

struct LayerTracker::Layer {
  // Whether the layer meets this tensor's storage for the first time.
  bool IsNew(const at::Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() &&
           storages.insert(tensor.storage().getWeakStorageImpl()).second;
  }

  std::string name;
  uint64_t first_autograd_node = 0;
  int64_t allocated_before = 0;
  int64_t parameter_bytes = 0;
  std::set<ValueId> read = {};
  std::set<ValueId> made = {};
  // Weak references let the memory go as usual, and still tell a storage from any other.
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> storages = {};
  // The autograd nodes that receive the gradients of the layer's inputs.
  std::set<const torch::autograd::Node*> exits = {};
  // Keeps those nodes alive until the layer's own autograd nodes refer to them.
  std::vector<std::shared_ptr<torch::autograd::Node>> alive = {};
};

LayerTracker::LayerTracker(const Graph& graph, at::Device device) : graph_(graph), device_(device) {
  for (const State& state : graph.state) {
    if (state.role == State::kParameter) parameters_.insert(state.value);
  }
}

void LayerTracker::Before(int node, const Values& values) {
  if (!forward_)
    forward_ = std::make_shared<Layer>(Layer{graph_.nodes[node].module, at::sequence_number::peek(),
                                             CurrentMemory(device_).tensor_bytes});
  Layer& layer = *forward_;
  for (const ValueId id : ValuesOf(graph_.nodes[node])) {
    const at::Tensor* input = TensorAt(values, id);
    if (input == nullptr || layer.made.contains(id) || !layer.read.insert(id).second) continue;
    layer.IsNew(*input);
    if (parameters_.contains(id)) {
      layer.parameter_bytes += static_cast<int64_t>(input->nbytes());
    } else if (input->requires_grad()) {
      layer.exits.insert(
          layer.alive.emplace_back(torch::autograd::impl::gradient_edge(*input).function).get());
    }
  }
  layer.made.insert(graph_.nodes[node].results.begin(), graph_.nodes[node].results.end());
}

void LayerTracker::After(int node, const Unit& unit, const Values& values, bool is_rerun) {
  if (node + 1 < unit.end && graph_.nodes[node + 1].module == forward_->name) return;
  const std::shared_ptr<Layer> layer = std::exchange(forward_, nullptr);
  Tensors outputs;
  int64_t bytes = 0;
  for (const ValueId id : layer->made) {
    const at::Tensor* output = TensorAt(values, id);
    if (output == nullptr) continue;
    outputs.push_back(*output);
    if (layer->IsNew(*output)) bytes += static_cast<int64_t>(output->nbytes());
  }
  layer->alive.clear();
  FollowBackward(layer, outputs);
  if (is_rerun) return;

  Profile::Record& record = AddRecord(*layer, Profile::FORWARD);
  record.set_activation_bytes(bytes);
  record.set_allocation_change_bytes(record.allocated_bytes() - layer->allocated_before);
  record.set_cumulative_bytes(cumulative_);
}

Profile::Record& LayerTracker::AddRecord(const Layer& layer, Profile::Direction direction) {
  Profile::Record& record = *profile_.add_records();
  record.set_name(layer.name);
  record.set_direction(direction);
  record.set_parameter_bytes(layer.parameter_bytes);
  record.set_activation_bytes(0);
  record.set_allocation_change_bytes(0);
  record.set_gathered_bytes(layer.parameter_bytes > 0 ? std::exchange(gathered_, 0) : 0);
  record.set_cumulative_bytes(0);
  RecordMemory(device_, record);
  return record;
}

// Autograd numbers its nodes as it makes them, and runs them from the last, so the nodes of one
// layer run one after another.
void LayerTracker::FollowBackward(const std::shared_ptr<Layer>& layer, const Tensors& outputs) {
  std::vector<torch::autograd::Node*> open;
  std::set<torch::autograd::Node*> seen;
  for (const at::Tensor& output : outputs) open.push_back(output.grad_fn().get());
  while (!open.empty()) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || node->num_outputs() == 0 ||
        node->sequence_nr() < layer->first_autograd_node || !seen.insert(node).second)
      continue;
    for (const torch::autograd::Edge& edge : node->next_edges())
      open.push_back(edge.function.get());

    const auto hook = [this, layer, node](const Tensors& gradients, const Tensors& incoming) {
      if (std::exchange(backward_, layer) != layer) {
        AddRecord(*layer, Profile::BACKWARD);
        for (const at::Tensor& gradient : incoming) layer->IsNew(gradient);
      }
      Profile::Record& record = *profile_.mutable_records()->rbegin();
      for (size_t i = 0; i < gradients.size(); ++i) {
        if (!layer->exits.contains(node->next_edge(i).function.get())) continue;
        if (layer->IsNew(gradients[i]))
          record.set_activation_bytes(record.activation_bytes() +
                                      static_cast<int64_t>(gradients[i].nbytes()));
      }
      RecordMemory(device_, record);
      return gradients;
    };
    node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(hook));
  }
}

v1::MemoryProfile LayerTracker::Summarised() const {
  constexpr size_t kLargest = 10;
  Profile profile = profile_;
  Profile::Summary& summary = *profile.mutable_summary();
  std::vector<Profile::Record> forwards;
  for (const Profile::Record& record : profile.records()) {
    summary.set_peak_allocated_bytes(
        std::max(summary.peak_allocated_bytes(), record.allocated_bytes()));
    summary.set_peak_reserved_bytes(
        std::max(summary.peak_reserved_bytes(), record.reserved_bytes()));
    if (record.direction() != Profile::FORWARD) continue;
    summary.set_total_activation_bytes(summary.total_activation_bytes() +
                                       record.activation_bytes());
    summary.set_total_forward_allocation_bytes(summary.total_forward_allocation_bytes() +
                                               record.allocation_change_bytes());
    forwards.push_back(record);
  }
  std::ranges::stable_sort(forwards, std::greater(), &Profile::Record::activation_bytes);
  forwards.resize(std::min(forwards.size(), kLargest));
  summary.mutable_largest_activations()->Assign(forwards.begin(), forwards.end());
  return profile;
}

}  // namespace lockstep
