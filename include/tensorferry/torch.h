#pragma once

/// @file
/// This header includes all of tensorferry's API for LibTorch programs. Link `tensorferry::torch`. A failure
/// in tensorferry throws ferry::Error, and the exceptions of LibTorch pass through.

#include "tensorferry/torch/audit.h"
#include "tensorferry/torch/checkpoint.h"
#include "tensorferry/torch/move.h"
#include "tensorferry/torch/value.h"
