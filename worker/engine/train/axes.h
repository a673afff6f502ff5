// Programs that use Session include the names of the mesh's axes from here.
#pragma once

#include "worker/engine/mesh/axes.h"  // IWYU pragma: export
