#include "check_attention.h"

bool model_is_right() { return attention_is_right(); }
