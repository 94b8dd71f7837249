// A released path to PaddingId.
#pragma once

#include "flashway/mask/segments.h"
