/* character_map.h - SentencePiece's precompiled normalization rules, as the Precompiled normalizer
 * applies them.
 *
 * A map is the size of a trie in bytes, that trie as a double array of 32-bit units, and the
 * replacements, each ended by a NUL. The trie leads from a text to the offset of its replacement.
 */
#pragma once

#include "base/buffer.h"
#include "text/span.h"

/* Whether the parts lie within the map, and the replacements are short and UTF-8. */
bool character_map_is_valid(struct span map);

/* Appends the normalized text, and stops early once `out` is past the limit. The map must be valid.
 */
void character_map_apply(struct span map, struct span text, size_t limit_bytes, struct buffer *out);
