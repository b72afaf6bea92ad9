#pragma once

/// This header is tensorferry's API for LibTorch programs. Link `tensorferry::torch`. Every failure of its
/// own is a ferry::Error.

#include "tensorferry/torch/audit.h"
#include "tensorferry/torch/checkpoint.h"
#include "tensorferry/torch/move.h"
#include "tensorferry/torch/value.h"
