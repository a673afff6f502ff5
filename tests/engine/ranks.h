// Runs ranks as threads, joined by real Gloo groups.
#pragma once

#include <barrier>
#include <functional>
#include <thread>
#include <vector>

#include "common/io/file.h"
#include "gtest/gtest.h"
#include "worker/engine/mesh/mesh.h"

namespace lockstep {

// `hosts` are what the ranks are told of where they are.
inline void OnRanks(int ranks, const std::function<void(Process&)>& body,
                    const std::vector<int>& hosts = {}) {
  const std::string file = testing::TempDir() + RandomHex();
  std::barrier done(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Process process(rank, at::kCPU, ConnectThroughFile(file, ranks, at::kCPU, "127.0.0.1"),
                      hosts);
      SCOPED_TRACE("rank " + std::to_string(rank));
      body(process);
      done.arrive_and_wait();
    });
  }
}

inline void OnMesh(const std::vector<Mesh::Axis>& axes,
                   const std::function<void(const Mesh&)>& body) {
  int ranks = 1;
  for (const Mesh::Axis& axis : axes) ranks *= axis.size;
  OnRanks(ranks, [&](Process& process) { body(Mesh(process, axes)); });
}

// Every rank's `local`, which has one shape, by rank.
inline std::vector<at::Tensor> FromAll(const Mesh& mesh, const at::Tensor& local) {
  const at::Tensor all =
      local.detach().unsqueeze(0).repeat_interleave(mesh.world().size(), 0).contiguous();
  mesh.world().AllGather(all.view(-1)).Wait();
  return all.unbind();
}

}  // namespace lockstep
