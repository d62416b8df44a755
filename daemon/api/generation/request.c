#include "api/generation/request.h"

#include <stdlib.h>

#include "api/generation/input/defaults.h"
#include "base/json/size.h"
#include "base/memory.h"

static json_t *parse_schema(const json_t *string, struct error *err)
{
    const char *text = json_string_value(string), *what = "the schema";
    size_t length = json_string_length(string);
    return json_check_values(json_count_values(text, length), MAX_REQUEST_VALUES, what, err)
               ? json_parse_exact(text, length, what, err)
               : NULL;
}

bool generation_request_set_grammar(struct generation_request *request, const char *field,
                                    enum grammar_kind kind, json_t *value, struct error *err)
{
    if (request->grammar.kind != GRAMMAR_NONE)
        return fail_field(err, field,
                          "%s: only one kind of structured output can be asked for, "
                          "and %s already has one",
                          field, request->grammar_field);
    if (kind == GRAMMAR_SCHEMA && json_is_string(value))
        value = parse_schema(value, err);
    else
        value = value ? json_incref(value) : json_pack("{s:s}", "type", "object");
    if (!value)
        return fail_field(err, field, "%s: %s", field, err->message);
    request->grammar = (struct grammar_source){.kind = kind, .value = value};
    request->grammar_field = field;
    return true;
}

bool generation_request_continues_text(const struct generation_request *request)
{
    return !request->input.messages || request->input.continue_final_message;
}

int generation_request_prompt_tops(const struct generation_request *request)
{
    int echoed = request->echo && request->logprobs ? (int)request->top_logprobs : -1;
    return request->prompt_logprobs ? MAX(echoed, (int)request->prompt_top_logprobs) : echoed;
}

bool sampling_read_numbers(const json_t *body, struct sampling *sampling, struct error *err)
{
    const struct {
        const char *name;
        float *value;
        double lowest, highest;
    } fields[] = {
        {"temperature", &sampling->temperature, 0, 1e6},
        {"min_p", &sampling->min_p, 0, 1},
        {"top_p", &sampling->top_p, 1e-30, 1},
        {"typical_p", &sampling->typical_p, 1e-30, 1},
        {"repetition_penalty", &sampling->repetition_penalty, 1e-6, 1e6},
        {"presence_penalty", &sampling->presence_penalty, -2, 2},
        {"frequency_penalty", &sampling->frequency_penalty, -2, 2},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        double value = *fields[i].value;
        if (!json_read_number(body, fields[i].name, fields[i].lowest, fields[i].highest, &value,
                              err))
            return false;
        *fields[i].value = (float)value;
    }
    if (sampling->temperature < GREEDY_BELOW)
        sampling->temperature = 0;
    return true;
}

bool generation_request_read_seed(const json_t *body, struct generation_request *request,
                                  struct error *err)
{
    const char *wide = json_wide_integer(json_field(body, "seed"));
    int64_t seed = -1;
    if (wide && (*wide == '-' || json_compare_digits(wide, "18446744073709551615") > 0))
        return fail_field(err, "seed", "seed must fit in 64 bits");
    if (!wide && !json_read_integer(body, "seed", INT64_MIN, INT64_MAX, &seed, err))
        return false;
    if (wide || seed != -1) {
        request->sampling.seed = wide ? strtoull(wide, NULL, 10) : (uint64_t)seed;
        request->seeded = true;
    }
    return true;
}

bool generation_request_read_stop(const json_t *body, struct generation_request *request,
                                  struct error *err)
{
    json_t *stop = json_field(body, "stop");
    if (!stop)
        return true;
    request->stop_strings = json_is_array(stop) ? json_incref(stop) : json_pack("[O]", stop);
    if (json_array_size(request->stop_strings) > MAX_STOP_STRINGS)
        return fail_field(err, "stop", "stop can have at most %d strings", MAX_STOP_STRINGS);
    for (size_t i = 0; i < json_array_size(request->stop_strings); i++) {
        const json_t *item = json_array_get(request->stop_strings, i);
        if (!json_is_string(item) || json_string_length(item) > MAX_STOP_BYTES)
            return fail_field(err, "stop",
                              "stop must be a string or an array of them, each of at most %d bytes",
                              MAX_STOP_BYTES);
    }
    return true;
}
