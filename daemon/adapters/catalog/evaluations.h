/* evaluations.h - how a version did on a data set. catalog_show lists these with the version, and
 * they are removed with it. */
#pragma once

#include "adapters/catalog/catalog.h"
#include "db/evaluation_table.h"

/* It blocks until the summary is durable. */
bool catalog_keep_evaluation(struct catalog *catalog, const char *name, uint32_t number,
                             const struct evaluation_row *evaluation, struct error *err);
