#include "check_attention.h"

int main() { return attention_is_right() ? 0 : 1; }
