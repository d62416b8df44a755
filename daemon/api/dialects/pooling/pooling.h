/* pooling.h - vLLM's routes for adapters that classify, score and embed. */
#pragma once

#include "api/generation/generation.h"

extern const struct dialect pooling_classify;
extern const struct dialect pooling_embeddings;
extern const struct dialect pooling_raw;
extern const struct dialect pooling_score;
extern const struct dialect pooling_rerank;
