// Must not compile: the library could never call these two members.
#include "flashway/mask/causal.h"

struct Mutable : flashway::Causal {
  void check(const flashway::MaskExtent& extent);
  flashway::MaskTraits traits();
};

int main() {
  flashway::detail::prepared(Mutable(), {});
  flashway::detail::traits_of(Mutable());
}
