#include "support/hostile_bytes.h"

#include <cstring>
#include <vector>

#include "flashway/paged_cache.h"
#include "support/choices.h"

namespace flashway::test {
namespace {

using Bytes = std::vector<std::byte>;
using detail::SavedHeader;
using detail::to_size;

void append_to(PagedCache& cache, Index id, Index tokens) {
  const std::vector<float> numbers(to_size(5 * tokens), 1.5f);
  const auto view = bshd(numbers.data(), 1, tokens, 1, 5);
  cache.append(id, view, view);
}

void edit(Choices& choices, Bytes& bytes) {
  const Index size = std::ssize(bytes);
  const Index kind = choices.between(0, 7);
  if (kind == 0) return bytes.resize(to_size(choices.between(0, size + 70)));
  if (size < 256) return;
  if (kind == 1) {
    bytes[to_size(choices.between(0, size - 1))] = static_cast<std::byte>(choices.between(0, 255));
    return;
  }
  std::byte* const place = &bytes[to_size(8 * choices.between(kind == 2 ? 0 : 10, 31))];
  std::uint64_t word = 0;
  std::memcpy(&word, place, sizeof word);
  word = choices.among<std::uint64_t>({0, 1, word + 1, word - 1, word + 64, word - 64, INT32_MAX,
                                       1ULL << 60, INT64_MAX, 1ULL << 63});
  std::memcpy(place, &word, sizeof word);
}

void mend_checksums(Bytes& bytes, Index page_bytes) {
  SavedHeader header;
  const Index after_header = std::ssize(bytes) - Index{sizeof header};
  if (after_header < 0) return;
  std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
  if (0 <= header.table_bytes && header.table_bytes <= after_header &&
      header.table_bytes % 64 == 0) {
    std::byte* const table = bytes.data() + sizeof header;
    header.table_checksum = header.checksum_of(table, header.table_bytes);
    const Index pages = (after_header - header.table_bytes) / (page_bytes + 4);
    for (Index page = 0; page < pages; ++page) {
      const std::uint32_t checksum =
          detail::crc32c(table + header.table_bytes + page * page_bytes, page_bytes);
      std::memcpy(&bytes[bytes.size() - to_size(4 * (pages - page))], &checksum, 4);
    }
  }
  header.checksum = header.right_checksum();
  std::memcpy(bytes.data(), &header, sizeof header);
}

void use(PagedCache& cache, Index id) {
  if (cache.length(id) == detail::max_seq) return;
  append_to(cache, id, 1);
  std::array<float, 5> q{1, 2, 3, 4, 5}, out{};
  cache.attend({.q = bshd(q.data(), 1, 1, 1, 5), .sequences = {&id, 1}},
               {bshd(out.data(), 1, 1, 1, 5)});
  cache.release(cache.load(cache.save(id)));
}

}  // namespace

Verdict try_hostile_bytes(std::span<const std::uint8_t> edits) {
  Choices choices(edits);
  const PagedCacheConfig config{.kv_heads = 1,
                                .dim = 5,
                                .keys = static_cast<CacheType>(choices.between(0, 4)),
                                .values = static_cast<CacheType>(choices.between(0, 4)),
                                .window = choices.among<Index>({0, 1, 70}),
                                .roll_back_depth = 0};
  PagedCache source(config), target(config);
  append_to(source, source.add_sequence(), choices.between(0, 200));
  append_to(source, source.fork(0), choices.between(0, 70));
  const bool is_whole = choices.one_in(2);
  const Bytes saved =
      is_whole ? detail::CacheWriter(detail::Access::state(source)).to_vector() : source.save(1);

  Bytes edited = saved;
  for (Index count = choices.between(1, 3); count > 0; --count) edit(choices, edited);
  const bool is_forged = !choices.one_in(4);
  if (is_forged) mend_checksums(edited, detail::Access::state(source).pool().page_bytes());
  const Bytes exact(edited.begin(), edited.end());  // So that a sanitizer sees a read past its end.
  detail::HeldSequences& held = detail::Access::state(target);
  try {
    is_whole ? detail::CacheReader(held, exact).restore() : static_cast<void>(target.load(exact));
  } catch (const Error&) {
    const bool is_unchanged = target.bytes_used() == 0 && target.add_sequence() == 0;
    return {true,
            is_unchanged && exact != saved ? "" : "a refusal was wrong, or changed the cache"};
  }
  if (!is_forged && exact != saved) return {false, "damaged bytes were loaded"};
  std::vector<Index> ids;
  ids.reserve(held.all().size());
  for (const auto& [id, sequence] : held.all()) ids.push_back(id);
  for (const Index id : ids) {
    use(target, id);
    target.release(id);
  }
  return {false, target.bytes_used() == 0 ? "" : "pages were lost"};
}

}  // namespace flashway::test
