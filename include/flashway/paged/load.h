// Checks saved bytes, and adds their sequences to a PagedCache.
//
// A page holds only numbers, so no bytes in it can steer a read or a write. Every count is held to
// the number of bytes that are really there before anything is allocated for it.
#pragma once

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "flashway/paged/saved_format.h"
#include "flashway/paged/sequences.h"

namespace flashway::detail {

class CacheReader {
 public:
  /// It borrows both arguments.
  CacheReader(HeldSequences& held, Span<const std::byte> bytes) : held_(held), bytes_(bytes) {
    read_header();
    check_shape();
  }

  /// For the bytes of one sequence. Returns its new id.
  Index add_sequence() && {
    require(header_.sequences == 1 && header_.next_id == 1,
            "the saved bytes hold a whole cache; expected those of one sequence");
    add(/*states_types=*/true);
    return held_.next_id() - 1;
  }

  /// For a cache that has had no sequence, where they keep their ids.
  void restore() && {
    require(held_.next_id() == 0, "only a new PagedCache can take the place of a saved one");
    add(/*states_types=*/false);
  }

 private:
  using Pages = std::vector<std::byte*>;

  static void require_intact(bool condition, const char* what) {
    require(condition, "the saved cache is damaged: ", what);
  }

  void read_header() {
    require(bytes_.size() >= 0 && (bytes_.data() != nullptr || bytes_.empty()),
            "the saved bytes are null, or their number is negative");
    const Index given = std::min<Index>(bytes_.size(), sizeof header_);
    std::copy_n(bytes_.data(), given, reinterpret_cast<std::byte*>(&header_));
    require(header_.magic == SavedHeader().magic,
            "these bytes are no saved cache: they do not start with \"flashway cache\"");
    require(header_.version <= saved_version, "the saved cache has version ", header_.version,
            ", and needs a later flashway than this one, which reads up to version ",
            saved_version);
    require(given == Index{sizeof header_}, "the saved cache is cut short: it has ", given,
            " bytes, and its header alone takes ", sizeof header_);
    require_intact(header_.checksum == header_.right_checksum() && header_.version >= 1,
                   "its header does not match its checksum");
  }

  void check_shape() const {
    const SavedShape own = SavedShape::of(held_.config());
    const SavedShape& saved = header_.shape;
    const auto check = [](const char* name, const auto& theirs, const auto& ours, bool are_equal) {
      require(are_equal, "the saved cache is for another shape: its ", name, " is ", theirs,
              ", and this PagedCache's is ", ours);
    };
    for (const auto& [name, field] : {std::pair{"kv_heads", &SavedShape::kv_heads},
                                      {"dim", &SavedShape::dim},
                                      {"v_dim", &SavedShape::v_dim},
                                      {"window", &SavedShape::window},
                                      {"roll_back_depth", &SavedShape::roll_back_depth}}) {
      check(name, saved.*field, own.*field, saved.*field == own.*field);
    }
    for (const auto& [name, field] :
         {std::pair{"type of keys", &SavedShape::keys}, {"type of values", &SavedShape::values}}) {
      const Index lowest = header_.pages == 0 ? static_cast<Index>(CacheType::as_given) : 0;
      require_intact(lowest <= saved.*field && saved.*field <= static_cast<Index>(CacheType::int4),
                     "it names no type");
      if (saved.*field < 0 || own.*field < 0) continue;
      check(name, formats[to_size(saved.*field)].name, formats[to_size(own.*field)].name,
            saved.*field == own.*field);
    }
  }

  void check_size(Index page_bytes) const {
    constexpr Index most = Index{1} << 60;
    require_intact(0 <= header_.table_bytes && header_.table_bytes <= most &&
                       header_.table_bytes % cache_line == 0 && 0 <= header_.pages &&
                       header_.pages <= most / page_bytes && 0 <= header_.sequences &&
                       0 <= header_.next_id && header_.next_id <= most,
                   "its header's counts are impossible");
    const Index size = first_page() + header_.pages * page_bytes + header_.trailer_bytes();
    require(bytes_.size() >= size, "the saved cache is cut short: it has ", bytes_.size(),
            " of its ", size, " bytes");
    require(bytes_.size() == size, "the saved cache has ", size, " bytes, but ", bytes_.size(),
            " were given");
  }

  void read_table() {
    const std::byte* next = bytes_.data() + sizeof header_;
    require_intact(header_.checksum_of(next, header_.table_bytes) == header_.table_checksum,
                   "its table does not match its checksum");
    const auto read = [&](Index lowest, Index highest) {
      require_intact(next != bytes_.data() + first_page(), "its table ends early");
      Index number = 0;
      std::memcpy(&number, std::exchange(next, next + sizeof number), sizeof number);
      require_intact(lowest <= number && number <= highest, "its table holds an impossible number");
      return number;
    };
    const Index window = held_.config().window;
    Index pages_seen = 0;
    for (Index count = 0, id = -1; count < header_.sequences; ++count) {
      id = read(id + 1, header_.next_id - 1);
      HeldSequence& sequence = sequences_[id];
      sequence.length = read(0, max_seq);
      // The next query still has its whole window.
      sequence.first_page =
          read(0, window == 0 ? 0 : std::max<Index>(0, sequence.length - window + 1) / page_tokens);
      std::vector<Index>& numbers = page_numbers_[id];
      for (Index token = sequence.first_token(); token < sequence.length; token += page_tokens) {
        numbers.push_back(read(0, std::min(pages_seen, header_.pages - 1)));
        pages_seen = std::max(pages_seen, numbers.back() + 1);
      }
      sequence.pages.resize(numbers.size());
    }
    require_intact(pages_seen == header_.pages, "it has pages that no sequence holds");
  }

  void add(bool states_types) {
    const CacheTypes types{static_cast<CacheType>(header_.shape.keys),
                           static_cast<CacheType>(header_.shape.values)};
    held_.with_types(types, states_types, [&](HeldSequences& held) {
      const bool is_old = header_.version == 1;
      const Index page_bytes = is_old ? version_1::page_bytes(held.layout(), header_.shape.kv_heads)
                                      : held.pool().page_bytes();
      check_size(page_bytes);
      read_table();
      held.add_on_new_pages(sequences_, header_.next_id, header_.pages, [&](const Pages& pages) {
        require_intact(is_old ? upgrade(held.layout(), page_bytes, pages) : copy(page_bytes, pages),
                       "its pages do not match their checksums");
        for (auto& [id, sequence] : sequences_) {
          std::ranges::transform(page_numbers_.at(id), sequence.pages.begin(),
                                 [&](Index number) { return pages[to_size(number)]; });
        }
      });
    });
  }

  /// These two fill the pages, and return whether those are intact.
  bool copy(Index page_bytes, const Pages& pages) const {
    const std::byte* next = bytes_.data() + first_page();
    const std::byte* saved = next + header_.pages * page_bytes;
    return std::ranges::all_of(pages, [&](std::byte* page) {
      const std::uint32_t found = crc32c(std::exchange(next, next + page_bytes), page_bytes, page);
      return std::memcmp(&found, std::exchange(saved, saved + sizeof found), sizeof found) == 0;
    });
  }

  bool upgrade(const CachedKeys& layout, Index page_bytes, const Pages& pages) const {
    const std::byte* next = bytes_.data() + first_page();
    const std::uint64_t found = version_1::checksum(next, header_.pages * page_bytes);
    for (std::byte* const page : pages) {
      version_1::upgrade_page(layout, header_.shape.kv_heads,
                              std::exchange(next, next + page_bytes), page);
    }
    return std::memcmp(&found, next, sizeof found) == 0;
  }

  Index first_page() const { return Index{sizeof header_} + header_.table_bytes; }

  HeldSequences& held_;
  Span<const std::byte> bytes_;
  SavedHeader header_;
  std::unordered_map<Index, HeldSequence> sequences_;
  std::unordered_map<Index, std::vector<Index>> page_numbers_;
};

}  // namespace flashway::detail
