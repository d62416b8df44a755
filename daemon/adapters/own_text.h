/* own_text.h - an adapter's tokenizer, chat template and end tokens: told apart from the base's by
 * digest, and loaded for the first request that needs them. */
#pragma once

#include "adapters/content_table.h"
#include "adapters/pack/binding.h"
#include "base/json/json.h"

/* Sets contents->base_text. */
bool own_text_digest_base(struct content_table *contents, struct error *err);

/* Checks an adapter's text files, and digests what they say rather than how they spell it. Sets the
 * content's row.text and tokenizer, and adds to its warnings. */
bool own_text_check(struct content_table *contents, const char *folder,
                    const struct file_list *files, struct binding *binding, struct error *err);

/* Adds a warning if the checked content has another tokenizer than the version it may replace. */
void own_text_compare(struct binding *binding, struct content *live, uint32_t number);

/* The digests, with zeros in place of those that equal the base's. */
struct text_digests own_text_beyond_base(const struct content_table *contents,
                                         const struct text_digests *text);

/* Frees what content_text loaded. */
void own_text_unload(struct content_internals *internals);
