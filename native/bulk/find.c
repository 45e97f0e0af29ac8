/* Searches memory for many byte strings ("needles", see needle.h) in one pass. */
#include "bulk.h"
#include "needle.h"

#include <string.h>

enum { FILTER_BITS = 18 };

/* Hashes a word to its bit in a filter, which rules out most offsets without a search. */
static inline uint32_t filter_slot(uint32_t word) {
    return word * 0x9e3779b1u >> (32 - FILTER_BITS);
}

static size_t first_with_word(const struct needle *needles, size_t count, uint32_t word) {
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        if (needles[middle].first_word < word)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

/* Looks at every fourth offset from `start` to `stop`, in data of `size` bytes. The needles are
 * sorted by their first words. Each match is written to `found` as an offset and a needle's index.
 * Returns the number of matches, which may be more than there was room for. */
EXPORT size_t rc_find(const unsigned char *data, size_t size, size_t start, size_t stop,
                      const struct needle *needles, size_t count, uint64_t *found, size_t room) {
    unsigned char filter[1 << FILTER_BITS >> 3] = {0};
    for (size_t index = 0; index < count; index++) {
        uint32_t slot = filter_slot(needles[index].first_word);
        filter[slot >> 3] |= 1 << (slot & 7);
    }
    size_t matches = 0;
    for (size_t at = start; at + 4 <= stop; at += 4) {
        uint32_t word;
        memcpy(&word, data + at, 4);
        uint32_t slot = filter_slot(word);
        if (__builtin_expect(!(filter[slot >> 3] & 1 << (slot & 7)), 1)) continue;
        size_t index = first_with_word(needles, count, word);
        for (; index < count && needles[index].first_word == word; index++) {
            struct needle needle = needles[index];
            if (needle.size > size - at || needle_hash(data + at, needle.size) != needle.hash)
                continue;
            if (matches < room) {
                found[2 * matches] = at;
                found[2 * matches + 1] = index;
            }
            matches++;
        }
    }
    return matches;
}
