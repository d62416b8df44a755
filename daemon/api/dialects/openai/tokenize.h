/* tokenize.h - /tokenize and /detokenize as vLLM has them, with the named adapter's tokenizer. */
#pragma once

#include "api/dialects/question.h"

json_answerer answer_tokenize;
json_answerer answer_detokenize;

/* The base's special tokens and chat template. */
json_answerer answer_tokenizer_info;
