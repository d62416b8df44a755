/* reply.c - a model's `output` in any syntax, read whole and a character at a time. */
#include "base/text/utf8.h"
#include "tests/fuzz/input.h"
#include "text/output/reply_parser.h"

#define TOOL_FORMATS 11
#define THINKING_FORMATS 8

static struct reply parse(const struct reply_syntax *syntax, struct span prompt, struct span output,
                          bool whole)
{
    struct reply_parser parser =
        reply_parser_start(syntax, reply_syntax_start(syntax, prompt, span_of("")));
    struct reply reply = {0};
    for (size_t start = 0, end = 0; start < output.length; start = end) {
        unicode_next(output, &end);
        end = whole ? output.length : end;
        reply_parser_feed(&parser, span_part(output, start, end), &reply);
        const struct buffer *last = reply.count ? &reply.parts[reply.count - 1].text : NULL;
        require(!last || utf8_is_valid(buffer_text(last), last->length));
    }
    reply_parser_end(&parser, &reply);
    reply_parser_free(&parser);
    return reply;
}

static void check_part(const struct reply_syntax *syntax, const struct part *part,
                       const struct part *twin)
{
    struct span text = span_of_buffer(&part->text);
    require(part->closed && part->kind == twin->kind && part->cut == twin->cut);
    require(span_compare(text, span_of_buffer(&twin->text)) == 0);
    if (part->kind != PART_CALL) {
        require(text.length > 0);
        return;
    }
    require(span_is(span_of(part->name), twin->name));
    require(utf8_is_valid(part->name, span_of(part->name).length));
    if (part->cut || syntax->tools.format->notation == NOTATION_JSON)
        return;
    /* What lorad translated is JSON, whatever the model wrote. jansson takes no NUL in a key. */
    struct error ignored;
    json_t *arguments = json_parse_exact(text.data, text.length, "arguments", &ignored);
    require(json_is_object(arguments) || span_find(text, 0, span_of("\\u0000")) != SIZE_MAX);
    json_decref(arguments);
}

void fuzz(const struct input *input)
{
    struct span output = input_part(input, "output"), prompt = input_part(input, "prompt");
    if (!output.data || !utf8_is_valid(output.data, output.length))
        return;
    json_t *given = input_json(input, "tools");
    json_t *schema = json_field(json_field(json_array_get(given, 0), "function"), "parameters");
    json_t *tools =
        json_pack("[{s:{s:s, s:O*}}]", "function", "name", "adopt", "parameters", schema);
    struct reply_syntax syntax =
        reply_syntax_choose(NULL, input_part(input, "thinking_format").length % THINKING_FORMATS,
                            input_part(input, "tool_format").length % TOOL_FORMATS, tools);
    prompt = prompt.data ? prompt : span_of("");
    struct reply whole = parse(&syntax, prompt, output, true);
    struct reply cut = parse(&syntax, prompt, output, false);
    require(whole.count == cut.count);
    for (size_t i = 0; i < whole.count; i++)
        check_part(&syntax, &whole.parts[i], &cut.parts[i]);
    reply_free(&whole);
    reply_free(&cut);
    json_decref(tools);
    json_decref(given);
}
