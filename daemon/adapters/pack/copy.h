/* copy.h - a version's packed copy on disk, from which a swap is a plain parallel read.
 *
 * The file is a header, a checksum for each page, and the run from the next multiple of 4 KiB. It
 * is disposable, so it is never synced: a copy that is missing, stale or torn is made again from
 * the blobs.
 */
#pragma once

#include <stdatomic.h>

#include "adapters/pack/binding.h"

/* Writes a packed content, whose digest is set, to a new file. */
bool copy_write(const struct content_table *contents, const struct binding *binding,
                const char *path, struct error *err);

/* The same in two parts, so that the digest can be computed during the first. */
bool copy_write_unnamed(const struct content_table *contents, const struct binding *binding,
                        const char *path, struct error *err);
bool copy_name(const char *path, const struct digest *content, struct error *err);

/* The size of that file. */
uint64_t copy_file_bytes(const struct binding *binding);

/* Writes it to its place in the store. A failure is only logged. */
void copy_replace(struct content_table *contents, const struct binding *binding);

/* Fills pages[0], pages[1], ... of `memory` with the version, counting in `loaded_bytes`. If it had
 * to be packed again, `repacked` says why; its code is ERR_NONE otherwise. */
bool copy_load(struct content *content, char *memory, const uint32_t *pages,
               atomic_uint_least64_t *loaded_bytes, struct error *repacked, struct error *err);

/* ERR_CORRUPT when the content has a copy for this packing that fails its checksums. */
bool copy_verify(struct content_table *contents, const struct digest *content, struct error *err);
