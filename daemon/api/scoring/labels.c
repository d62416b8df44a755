#include "api/scoring/labels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/generation/input/head_input.h"
#include "api/generation/tasks.h"
#include "base/memory.h"

#define NO_LABEL SIZE_MAX

bool head_check_scorable(const struct head *head, const char *name, struct error *err)
{
    if (head->task == TASK_EMBED)
        return fail_field(err, "name", "%s makes embeddings, which have no loss or accuracy", name);
    return head->task == TASK_GENERATE || head->activation != HEAD_NONE ||
           fail_field(err, "name", "%s gives numbers and no labels, so it has no accuracy", name);
}

/* ---- Reading a label */

static const char *label_at(const struct head *head, size_t index)
{
    return json_string_value(json_array_get(head->labels, index));
}

static bool parse_number(const char *text, double *out)
{
    char *end;
    *out = strtod(text, &end);
    return end != text && !end[strspn(end, " \t")] && isfinite(*out);
}

/* As a number or a truth value. A column of integers with a gap in it is saved as 1.0. */
static size_t index_in(const char *text, size_t count)
{
    double number;
    if (count == 2 && (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0))
        return strcasecmp(text, "true") == 0;
    bool is_index = parse_number(text, &number) && number >= 0 && number < (double)count &&
                    number == floor(number);
    return is_index ? (size_t)number : NO_LABEL;
}

/* The only name that is the text, but for case and the spaces around it. */
static size_t find_loosely(const struct head *head, const char *text)
{
    size_t found = NO_LABEL, matches = 0;
    text += strspn(text, " \t");
    for (size_t i = 0; i < json_array_size(head->labels); i++) {
        size_t length = strlen(label_at(head, i));
        if (strncasecmp(label_at(head, i), text, length) == 0 &&
            !text[length + strspn(text + length, " \t")]) {
            found = i;
            matches++;
        }
    }
    return matches == 1 ? found : NO_LABEL;
}

/* Where names are numbers, such as 1 to 5 stars, a number is never taken for an index. */
static bool mark_label(const struct head *head, const char *text, bool *wanted, struct error *err)
{
    size_t count = json_array_size(head->labels), found = NO_LABEL;
    bool has_numbers = false;
    for (size_t i = 0; i < count; i++) {
        double ignored;
        has_numbers |= parse_number(label_at(head, i), &ignored);
        found = strcmp(label_at(head, i), text) == 0 ? i : found;
    }
    if (found == NO_LABEL)
        found = find_loosely(head, text);
    if (found == NO_LABEL && !has_numbers)
        found = index_in(text, count);
    if (found != NO_LABEL)
        return wanted[found] = true;
    struct buffer names = {0};
    json_append(&names, head->labels);
    error_set(err, ERR_INVALID, "", "the label '%.60s' is %s one of %.200s", text,
              has_numbers ? "not" : "neither an index from 0 nor", names.data);
    buffer_free(&names);
    return false;
}

/* A list of names, or of a 0 or 1 for each output. */
static bool mark_list(const struct head *head, const json_t *list, bool *wanted, struct error *err)
{
    size_t count = json_array_size(head->labels), i;
    bool of_names = json_is_string(json_array_get(list, 0)) || json_array_size(list) == 0;
    bool ok = json_is_array(list) && (of_names || json_array_size(list) == count);
    const json_t *item;
    json_array_foreach (list, i, item) {
        int64_t flag = -1;
        ok = ok && (of_names ? json_is_string(item)
                             : json_as_integer(item, &flag) && (flag == 0 || flag == 1));
        if (ok && !of_names)
            wanted[i] = flag;
        else if (ok && !mark_label(head, json_string_value(item), wanted, err))
            return false;
    }
    return ok ||
           fail(err, ERR_INVALID,
                "a list of labels is JSON, with names or with a 0 or 1 for each of the %zu", count);
}

static bool read_label(const struct head *head, const char *text, bool *wanted, struct error *err)
{
    if (json_array_size(head->labels) == 1) {
        size_t flag = index_in(text, 2);
        *wanted = flag == 1;
        return flag != NO_LABEL ||
               fail(err, ERR_INVALID, "with one output the label is 0 or 1, not '%.60s'", text);
    }
    if (head->activation == HEAD_SOFTMAX || *text != '[')
        return mark_label(head, text, wanted, err);
    json_t *list = json_parse(text, strlen(text), "label", err);
    bool ok = mark_list(head, list, wanted, err);
    json_decref(list);
    return ok;
}

/* ---- Rows */

static bool read_input(const struct inference *inference, const json_t *row,
                       struct prompt_input *input, struct error *err)
{
    json_t *text = json_field(row, "text");
    if (!json_is_string(text))
        return fail(err, ERR_INVALID, "a row for a classifier needs text and label");
    *input = (struct prompt_input){"text", json_pack("[O]", text), .variables = json_object(),
                                   .add_special_tokens = true};
    prompt_input_add_defaults(input, inference->template_variables);
    return true;
}

bool labelled_row_encode(const struct inference *inference, const struct served_model *model,
                         const json_t *row, struct labelled_row *out, struct error *err)
{
    const struct head *head = served_model_head(model);
    const char *label = NULL;
    struct prompt_input input = {0};
    struct prompt prompt = {0};
    out->wanted = xcalloc(json_array_size(head->labels), sizeof *out->wanted);
    bool ok = read_input(inference, row, &input, err) &&
              json_read_string(row, "label", &label, err) &&
              (label || fail(err, ERR_INVALID, "it has no label")) &&
              read_label(head, label, out->wanted, err);
    if (ok) {
        head_input_fit(&input, head);
        ok = prompt_encode(&input, 0, model, &prompt, err);
    }
    prompt_input_free(&input);
    out->tokens = prompt.tokens;
    if (!ok)
        return false;
    out->tokens.count = task_prompt_count(model, &out->tokens);
    return (out->tokens.count && out->tokens.count <= inference->models.context) ||
           fail(err, ERR_INVALID, "it has %zu tokens, and the model takes from 1 to %u",
                out->tokens.count, inference->models.context);
}

void labelled_row_free(struct labelled_row *row)
{
    token_list_free(&row->tokens);
    free(row->wanted);
}

/* ---- Judging */

static void append_label(struct buffer *names, const struct head *head, size_t index, bool is_set)
{
    if (json_array_size(head->labels) == 1)
        buffer_printf(names, "%d", is_set);
    else if (is_set)
        buffer_printf(names, "%s%s", names->length ? ", " : "", label_at(head, index));
}

/* Cross-entropy: over all outputs for a softmax, and else the mean of each output's own. */
static double loss_of(const struct head *head, const float *scores, const bool *wanted)
{
    uint32_t count = (uint32_t)json_array_size(head->labels);
    double largest = scores[head_likeliest(scores, count)], sum = 0, own = 0, binary = 0;
    for (uint32_t i = 0; i < count; i++) {
        double against = wanted[i] ? -scores[i] : scores[i];
        sum += exp(scores[i] - largest);
        own += wanted[i] ? scores[i] : 0;
        binary += fmax(against, 0) + log1p(exp(-fabs(against)));
    }
    return head->activation == HEAD_SOFTMAX ? log(sum) + (largest - own) : binary / count;
}

double labelled_row_judge(const struct labelled_row *row, const struct head *head,
                          const float *scores, json_t *result)
{
    uint32_t count = (uint32_t)json_array_size(head->labels);
    uint32_t likeliest = head_likeliest(scores, count);
    struct buffer output = {0}, expected = {0};
    bool correct = true;
    for (uint32_t i = 0; i < count; i++) {
        bool is_chosen = head->activation == HEAD_SOFTMAX ? i == likeliest : scores[i] > 0;
        correct &= is_chosen == row->wanted[i];
        append_label(&output, head, i, is_chosen);
        append_label(&expected, head, i, row->wanted[i]);
    }
    json_put(result, "correct", json_boolean(correct));
    json_put(result, "output", json_text(buffer_text(&output)));
    json_put(result, "expected", json_text(buffer_text(&expected)));
    buffer_free(&output);
    buffer_free(&expected);
    return loss_of(head, scores, row->wanted);
}
