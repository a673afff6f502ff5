// Makes one mistake that the dry GPU must find. Run it on two ranks as: planted FAULT RANK FILE.
#include <ATen/ops/zeros.h>

#include <iostream>
#include <string_view>

#include "worker/engine/device/device.h"
#include "worker/engine/mesh/mesh.h"

namespace lockstep {
namespace {

void Commit(std::string_view fault, const Mesh& mesh) {
  const bool is_first = mesh.rank() == 0;
  Communicator& one = mesh.world("one");
  Communicator& other = mesh.world("other");
  const auto zeros = [&](int64_t count) { return at::zeros({count}, mesh.device()); };
  const at::Tensor values = zeros(8);
  // The faults below come after NCCL has made its connections.
  for (Communicator* group : {&one, &other}) {
    group->AllGather(values).Wait();
    group->Broadcast(values, 0).Wait();
  }

  if (fault == "host_access") std::cout << *values.const_data_ptr<float>();
  if (fault == "unmatched" && is_first) one.AllReduce(values).Wait();
  if (fault == "sizes") one.Broadcast(zeros(is_first ? 8 : 9), 0).Wait();
  if (fault == "order") {
    (is_first ? one.AllReduce(values) : one.Broadcast(values, 0)).Wait();
    (is_first ? one.Broadcast(values, 0) : one.AllReduce(values)).Wait();
  }
  if (fault == "two_communicators" || fault == "none") {
    const bool swaps = fault != "none" && !is_first;
    Transfer earlier = (swaps ? other : one).AllReduce(values);
    Transfer later = (swaps ? one : other).AllReduce(zeros(8));
    earlier.Wait();
    later.Wait();
    values.add_(1);
  }
  if (fault == "early_read" || fault == "early_write") {
    // The other rank never joins in, so the transfer cannot be seen to be over.
    if (is_first) {
      Transfer transfer = fault == "early_read" ? one.AllGather(values) : one.Broadcast(values, 0);
      fault == "early_read" ? values.sum() : values.add_(1);
      transfer.Wait();
    }
  }
  values.cpu();
  std::array<int64_t, 1> barrier = {};
  one.SumIntegers(barrier);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const int rank = std::stoi(argv[2]);
  const at::Device device = lockstep::OpenDevice(lockstep::v1::CUDA, rank, 1);
  lockstep::Process process(rank, device,
                            lockstep::ConnectThroughFile(argv[3], 2, device, "127.0.0.1"));
  lockstep::Commit(argv[1], {process, {{"all", 2}}});
  std::_Exit(0);
}
