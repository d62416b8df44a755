/* tasks.h - what differs for a model that classifies or embeds. */
#pragma once

#include "api/generation/generation.h"

/* A zeroed head for the base and for adapters that generate. */
const struct head *served_model_head(const struct served_model *model);

/* Refuses a model that the dialect is not for, and names the routes that are. */
bool task_check(const struct generation *generation, const struct dialect *dialect,
                struct error *err);

/* What to ask of the engine for a version with this head. */
struct pooling task_pooling(const struct head *head, const struct base_model *base);

/* How many of a prompt's tokens the engine is to run. As in transformers, a classifier reads the
 * last token that is not padding, even where the pad token is also the one that ends a text. */
uint32_t task_prompt_count(const struct served_model *model, const struct token_list *prompt);
