#include "worker/engine/state/reducer.h"

#include <ranges>

#include "worker/engine/mesh/axes.h"

namespace lockstep {

std::unique_ptr<Reducer> MakeReducer(const ModelState& state, int bucket, bool is_ordered) {
  const RankLayout& layout = state.layout();
  const Bucket& contents = state.parameters().buckets()[bucket];
  const std::vector<int> holders = layout.stage.HoldersOf(contents);
  ReducerSetting setting = {layout.MeshOf(contents),
                            DealOf(contents, layout.deal),
                            contents.elements,
                            state.parameters().options(bucket),
                            layout.mesh.group(layout.mesh.AxisOf(kPipelineAxis), holders, "tied"),
                            {}};
  for (const int unit : contents.units | std::views::reverse) {
    setting.users.push_back(
        static_cast<int>(std::ranges::find(holders, layout.stage.StageOf(unit)) - holders.begin()));
  }
  return is_ordered ? MakeOrderedReducer(setting) : MakeNativeReducer(setting);
}

}  // namespace lockstep
