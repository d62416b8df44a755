#include "api/dialects/openai/spelling.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

#define MAX_NUMBER_BYTES 64

/* Returns a new value, or NULL to keep this one. */
typedef json_t *converter(const json_t *value);

static json_t *to_switch(const json_t *value)
{
    static const char *const words[][2] = {{"0", "1"},        {"f", "t"},    {"n", "y"},
                                           {"false", "true"}, {"no", "yes"}, {"off", "on"}};
    double number = json_number_value(value);
    if (json_is_number(value))
        return number == 0 || number == 1 ? json_boolean(number == 1) : NULL;
    for (size_t i = 0; i < COUNT_OF(words) && json_is_string(value); i++)
        for (size_t truth = 0; truth < 2; truth++)
            if (json_string_length(value) == strlen(words[i][truth]) &&
                strcasecmp(json_string_value(value), words[i][truth]) == 0)
                return json_boolean(truth);
    return NULL;
}

/* Whether a field takes a fraction is for its reader to say. */
static json_t *to_number(const json_t *value)
{
    if (json_is_boolean(value))
        return json_integer(json_is_true(value));
    const char *text = json_string_value(value);
    size_t length = json_string_length(value), kept = 0;
    if (!text || length >= MAX_NUMBER_BYTES || strspn(text, "0123456789+-._eE \t\r\n") != length)
        return NULL;
    char plain[MAX_NUMBER_BYTES] = {0}, *end;
    for (size_t i = 0; i < length; i++)
        if (text[i] != '_')
            plain[kept++] = text[i];
    double number = strtod(plain, &end);
    if (end == plain || end[strspn(end, " \t\r\n")] || !isfinite(number))
        return NULL;
    bool is_integer = !strpbrk(plain, ".eE") && fabsl(strtold(plain, NULL)) <= INT64_MAX;
    return is_integer ? json_integer(strtoll(plain, NULL, 10)) : json_real(number);
}

static void convert_member(json_t *object, const char *key, converter *convert)
{
    const json_t *value = json_field(object, key);
    json_t *converted = value ? convert(value) : NULL;
    if (converted)
        json_object_set_new(object, key, converted);
}

static json_t *convert_each(const json_t *container, converter *convert)
{
    json_t *copy = json_copy((json_t *)container), *value;
    const char *key;
    json_object_foreach ((json_t *)container, key, value)
        convert_member(copy, key, convert);
    for (size_t i = 0; i < json_array_size(copy); i++)
        if ((value = convert(json_array_get(copy, i))))
            json_array_set_new(copy, i, value);
    return copy;
}

static json_t *to_numbers(const json_t *container)
{
    return convert_each(container, to_number);
}

static json_t *to_switches(const json_t *container)
{
    return convert_each(container, to_switch);
}

static json_t *to_structure(const json_t *outputs)
{
    json_t *copy = json_copy((json_t *)outputs);
    convert_member(copy, "json_object", to_switch);
    convert_member(copy, "disable_any_whitespace", to_switch);
    convert_member(copy, "disable_additional_properties", to_switch);
    return copy;
}

static json_t *to_function(const json_t *function)
{
    json_t *copy = json_copy((json_t *)function);
    convert_member(copy, "strict", to_switch);
    return copy;
}

static json_t *to_tool(const json_t *tool)
{
    json_t *copy = json_copy((json_t *)tool);
    convert_member(copy, "function", to_function);
    return copy;
}

static json_t *to_tools(const json_t *tools)
{
    return convert_each(tools, to_tool);
}

/* clang-format off */
static const struct {
    converter *convert;
    const char *names[24];
} fields[] = {
    {to_switch, {"add_generation_prompt", "add_special_tokens", "continue_final_message", "echo",
                 "ignore_eos", "include_reasoning", "include_stop_str_in_output",
                 "parallel_tool_calls", "return_prompt_text", "return_token_ids",
                 "return_token_offsets", "return_token_strs", "return_tokens_as_token_ids",
                 "return_weight_versions", "skip_special_tokens", "stream", "use_beam_search",
                 "watermarking"}},
    {to_number, {"frequency_penalty", "max_completion_tokens", "max_tokens", "min_p", "min_tokens",
                 "n", "presence_penalty", "priority", "repetition_penalty",
                 "routed_experts_prompt_start", "seed", "temperature", "top_k", "top_p",
                 "truncate_prompt_tokens"}},
    {to_numbers, {"allowed_token_ids", "logit_bias", "repetition_detection", "stop_token_ids"}},
    {to_switches, {"stream_options"}},
    {to_structure, {"structured_outputs"}},
    {to_tools, {"tools"}},
};
/* clang-format on */

json_t *openai_respell(const json_t *body, bool is_chat)
{
    json_t *copy = json_copy((json_t *)body);
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        for (const char *const *name = fields[i].names; *name; name++)
            convert_member(copy, *name, fields[i].convert);
    if (is_chat) /* In a completion it is a count, which vLLM takes only as a number. */
        convert_member(copy, "logprobs", to_switch);
    return copy;
}
