/* merge.h - a weighted sum of versions, written out as one PEFT adapter.
 *
 * The factors are set side by side: s1·B1·A1 + s2·B2·A2 = [s1·B1 s2·B2]·[A1; A2]. So the sum is
 * exact, and its rank is the sum of the ranks.
 */
#pragma once

#include "adapters/catalog/catalog.h"

/* Fills an empty folder, for an import to take. The tokenizer and template are those that the mix
 * has in a request. It blocks. */
bool merge_write(struct catalog *catalog, const struct selection *mix, const char *folder,
                 struct error *err);
