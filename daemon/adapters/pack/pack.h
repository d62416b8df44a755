/* pack.h - from an opened adapter to the packed run that kernels/layout.h describes.
 *
 * For a page layout with several slices, the run is one of equal length for each shard in turn: an
 * ordinary packed adapter, for a model of that shard's shape.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "formats/peft/peft.h"
#include "kernels/layout.h"
#include "model/model.h"

/* Changes whenever the same adapter would pack to other bytes, so that old copies are remade. */
#define PACK_FORMAT 2

struct pack_size {
    uint32_t pages;
    uint64_t used_bytes; /* from the start of the run; only its last page is partly used */
    uint32_t largest_rank;
    uint32_t features; /* enum adapter_feature */
    uint32_t vocab;
};

/* Reads no weights. */
struct pack_size pack_measure(const struct peft_adapter *adapter, struct page_layout page);

/* Writes every one of the used_bytes at `run`, which is aligned for floats, and nothing beyond.
 * Modules are written, or else DoRA's gains computed, on up to `threads` threads. Refuses,
 * naming the tensor, values that are NaN, infinite or too large for the page's dtype. */
bool pack_write(const struct peft_adapter *adapter, struct page_layout page, unsigned threads,
                void *run, struct error *err);

/* The size of a plain adapter of this rank on all seven projections of every layer. */
struct pack_size pack_measure_plain(const struct model_config *model, struct page_layout page,
                                    uint32_t rank);
