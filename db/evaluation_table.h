/* evaluation_table.h - summaries of versions' evaluations. Call these inside a transaction of
 * database.h. */
#pragma once

#include <stdint.h>

#include "base/json/json.h"
#include "db/database.h"

/* Of each version, the latest. */
#define KEPT_EVALUATIONS 20

struct evaluation_row {
    struct digest data;
    const char *file; /* the name that the data had */
    int64_t rows;

    /* NAN for what was not measured. */
    double loss, accuracy, exact_match, valid_json;
};

/* Figures that it lacks stay as an earlier evaluation on the same data and base left them. */
void db_put_evaluation(struct database *db, const char *name, uint32_t number,
                       const struct evaluation_row *evaluation);

/* Those on the base that the version is accepted for, the latest first, as a new array. */
json_t *db_evaluations(struct database *db, const char *name, uint32_t number);
