#pragma once

// The passes that prepare the layers of a mixture of experts.

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Sets State::is_stack.
void MarkStacks(Graph& graph);

// The largest expert axis that the graph can take: the fewest experts of any layer. It is 1 if the
// graph has no experts, or some whose weights are no stacks.
int MostExpertRanks(const Graph& graph);

// Puts lockstep::note_routing before each layer's experts, and lists those layers in
// Graph::expert_layers. It leaves out the layers of a DPO reference. Nothing reads the new nodes,
// so no pass that removes dead nodes may follow.
void NoteRoutings(Graph& graph);

}  // namespace lockstep
