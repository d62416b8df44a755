/* verify.c - shows how far an adapter moves the outputs. */
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static void print_head_report(const json_t *report)
{
    const json_t *probe;
    size_t i;
    json_array_foreach (json_object_get(report, "probes"), i, probe) {
        print_line("%s", text_at(probe, "prompt"));
        if (json_field(probe, "label"))
            print_line("  label:  %s (%.3g)", text_at(probe, "label"), number_at(probe, "score"));
        if (json_field(probe, "mean_shift"))
            print_line("  shift:  %.3g", number_at(probe, "mean_shift"));
    }
    putchar('\n');
    print_line(
        "%s moves the base's vectors by a cosine distance of %.3g on average, and of %.3g at "
        "most.",
        text_at(report, "adapter"), number_at(report, "mean_shift"),
        number_at(report, "largest_shift"));
}

static void print_text_report(const json_t *report)
{
    const json_t *probes = json_object_get(report, "probes"), *probe;
    size_t i;
    json_array_foreach (probes, i, probe) {
        print_line("%s", text_at(probe, "prompt"));
        print_line("  base:     %s", text_at(probe, "base"));
        print_line("  adapter:  %s", text_at(probe, "adapter"));
    }
    putchar('\n');
    print_line(
        "%s changes %lld of %zu outputs, and the likeliest token at %.0f%% of prompt positions.",
        text_at(report, "adapter"), integer_at(report, "changed_outputs"), json_array_size(probes),
        100 * number_at(report, "changed_predictions"));
    print_line("Log-probabilities move by %.3g on average, and by %.3g at most.",
               number_at(report, "mean_shift"), number_at(report, "largest_shift"));
}

static void print_report(const json_t *report)
{
    (generates_text(report) ? print_text_report : print_head_report)(report);
    if (json_field(report, "largest_shift") && number_at(report, "largest_shift") == 0)
        print_notice("warning: it has no effect on these prompts; was it saved before training?");
}

bool run_verify(struct invocation *invocation, struct error *err)
{
    json_t *body = arguments_of(invocation, "name", operand(invocation, 0));
    if (operand(invocation, 1))
        json_object_set_new(body, "prompts", operands_json(invocation, 1));
    return present(invocation, client_post(invocation->client, "/admin/verify", body, err),
                   print_report);
}
