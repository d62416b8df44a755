#include "tui/eval/tally.h"

#include <stdlib.h>

#include "tui/client/reply.h"

/* ---- Adding up */

static double mean_loss(const json_t *result)
{
    return number_at(result, "loss") / number_at(result, "tokens");
}

static bool is_valid_json(const json_t *text)
{
    json_t *value = json_loadb(json_string_value(text), json_string_length(text),
                               JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    json_decref(value);
    return value != NULL;
}

static void release(struct worse_row *worse)
{
    json_decref(worse->row);
    json_decref(worse->result);
    json_decref(worse->reference);
}

static void offer_worse_row(struct tally *tally, struct worse_row worse)
{
    if (tally->worst_count == WORST_ROWS) {
        if (worse.change <= tally->worst[WORST_ROWS - 1].change)
            return;
        release(&tally->worst[--tally->worst_count]);
    }
    size_t at = tally->worst_count++;
    for (; at && tally->worst[at - 1].change < worse.change; at--)
        tally->worst[at] = tally->worst[at - 1];
    tally->worst[at] = (struct worse_row){worse.change, json_incref(worse.row),
                                          json_incref(worse.result), json_incref(worse.reference)};
}

static void add_pair(struct tally *tally, json_t *row, json_t *result, json_t *reference)
{
    double change = number_at(result, "loss") - number_at(reference, "loss");
    double tokens = number_at(reference, "tokens");
    bool correct = true_at(result, "correct"), was_correct = true_at(reference, "correct");
    paired_losses_add(&tally->pairs, change, tokens);
    tally->gained += correct && !was_correct;
    tally->lost += was_correct && !correct;
    if (tally->classifies ? was_correct && !correct : change > 0)
        offer_worse_row(tally, (struct worse_row){change / tokens, row, result, reference});
}

void tally_add(struct tally *tally, json_t *row, json_t *result, json_t *reference)
{
    const json_t *output = json_field(result, "output");
    tally->rows++;
    tally->tokens += integer_at(result, "tokens");
    tally->loss += number_at(result, "loss");
    tally->correct += true_at(result, "correct");
    if (output && !tally->classifies) {
        bool cut_off = true_at(result, "cut_off");
        tally->generated++;
        tally->exact_matches += json_equal(output, json_field(result, "expected"));
        tally->valid_json += is_valid_json(output);
        tally->cut_off += cut_off;
    }
    if (reference)
        add_pair(tally, row, result, reference);
}

void tally_free(struct tally *tally)
{
    free(tally->name);
    for (size_t i = 0; i < tally->worst_count; i++)
        release(&tally->worst[i]);
}

/* ---- Figures */

static json_t *share_json(uint64_t count, uint64_t total)
{
    return total ? json_real((double)count / (double)total) : json_null();
}

json_t *tally_summary(const struct tally *tally)
{
    return json_pack("{s:s, s:o, s:I, s:f, s:o, s:o, s:o, s:o}", "name", tally->name, "version",
                     tally->version ? json_integer(tally->version) : json_null(), "tokens",
                     (json_int_t)tally->tokens, "loss", tally->loss / (double)tally->tokens,
                     "accuracy", share_json(tally->correct, tally->classifies ? tally->rows : 0),
                     "exact_match", share_json(tally->exact_matches, tally->generated),
                     "valid_json", share_json(tally->valid_json, tally->generated), "cut_off",
                     share_json(tally->cut_off, tally->generated));
}

/* Of a conversation, the last message that is not the assistant's. */
static json_t *question_of(const json_t *row)
{
    const json_t *messages = json_field(row, "messages");
    for (size_t count = json_array_size(messages); count > 0; count--) {
        const json_t *message = json_array_get(messages, count - 1);
        json_t *content = json_field(message, "content");
        if (!text_is(message, "role", "assistant"))
            return json_is_array(content) ? json_field(json_array_get(content, 0), "text")
                                          : content;
    }
    return json_field(row, json_field(row, "prompt") ? "prompt" : "text");
}

static json_t *side_json(const json_t *result)
{
    return json_pack("{s:f, s:O?}", "loss", mean_loss(result), "output",
                     json_field(result, "output"));
}

static json_t *worst_json(const struct tally *tally)
{
    json_t *rows = json_array();
    for (const struct worse_row *worse = tally->worst; worse < tally->worst + tally->worst_count;
         worse++)
        json_array_append_new(
            rows, json_pack("{s:I, s:O?, s:O?, s:o, s:o}", "line", integer_at(worse->row, "line"),
                            "prompt", question_of(worse->row), "expected",
                            json_field(worse->result, "expected"), "before",
                            side_json(worse->reference), "after", side_json(worse->result)));
    return rows;
}

/* The bounds are those of the harm: a rise in loss, or a fall in accuracy. */
static const char *verdict_of(bool enough_rows, double least_harm, double most_harm, double margin)
{
    if (!enough_rows)
        return "too_few_rows";
    if (most_harm < 0)
        return "better";
    if (most_harm < margin)
        return "within_margin";
    return least_harm > 0 ? "worse" : "unclear";
}

json_t *tally_comparison(const struct tally *tally, const struct tally *reference, double margin,
                         bool enough_rows)
{
    struct interval interval =
        tally->classifies ? paired_accuracy_interval(tally->rows, tally->gained, tally->lost)
                          : paired_losses_interval(&tally->pairs);
    const char *verdict = tally->classifies
                              ? verdict_of(enough_rows, -interval.high, -interval.low, margin)
                              : verdict_of(enough_rows, interval.low, interval.high, margin);
    return json_pack("{s:s, s:s, s:s, s:f, s:o, s:o, s:s, s:o}", "name", tally->name, "reference",
                     reference->name, "metric", tally->classifies ? "accuracy" : "loss",
                     "difference", interval.difference, "low", json_finite(interval.low), "high",
                     json_finite(interval.high), "verdict", verdict, "worst", worst_json(tally));
}
