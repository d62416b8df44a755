/* normalizers.c - the normalizers of tokenizer.json, as steps. */
#include <openssl/evp.h>
#include <stdlib.h>

#include "base/memory.h"
#include "text/tokenizer/character_map.h"
#include "text/tokenizer/read/components.h"

static bool add(struct reader *reader, struct step step)
{
    return steps_add(&reader->tokenizer->normalizer, step, reader->err);
}

static bool replace_matches(struct reader *reader, const char *pattern, const char *text)
{
    return add(reader, (struct step){.kind = STEP_REPLACE_MATCHES,
                                     .pattern = span_of(pattern),
                                     .text = span_of(text)});
}

/* For the normalizers that have no settings and are one step. */
static bool read_plain(struct reader *reader, const json_t *settings)
{
    static const struct {
        const char *type;
        enum step_kind kind;
    } kinds[] = {
        {"ByteLevel", STEP_BYTE_LEVEL},
        {"Lowercase", STEP_LOWERCASE},
        {"NFC", STEP_NFC},
        {"NFD", STEP_NFD},
        {"NFKC", STEP_NFKC},
        {"NFKD", STEP_NFKD},
    };
    size_t i = 0;
    while (i + 1 < COUNT_OF(kinds) && !span_is(text_of(settings, "type"), kinds[i].type))
        i++;
    return add(reader, (struct step){.kind = kinds[i].kind});
}

static bool read_prepend(struct reader *reader, const json_t *settings)
{
    return add(reader, (struct step){.kind = STEP_PREPEND, .text = text_of(settings, "prepend")});
}

bool add_replace(struct reader *reader, struct steps *steps, const json_t *settings)
{
    const json_t *pattern = json_object_get(settings, "pattern");
    bool is_regex = json_field(pattern, "Regex");
    struct step step = {
        .kind = is_regex ? STEP_REPLACE_MATCHES : STEP_REPLACE,
        .pattern = text_of(pattern, is_regex ? "Regex" : "String"),
        .text = text_of(settings, "content"),
    };
    if (step.pattern.length == 0)
        return refuse(reader, "Replace with an empty pattern");
    return steps_add(steps, step, reader->err);
}

static bool read_replace(struct reader *reader, const json_t *settings)
{
    return add_replace(reader, &reader->tokenizer->normalizer, settings);
}

/* The look-behind tries each run of white space once, which keeps the time linear. */
static bool read_strip(struct reader *reader, const json_t *settings)
{
    return (!is_set(settings, "strip_left") || replace_matches(reader, "\\A\\s+", "")) &&
           (!is_set(settings, "strip_right") || replace_matches(reader, "(?<!\\s)\\s++\\z", ""));
}

static bool read_strip_accents(struct reader *reader, const json_t *settings)
{
    (void)settings;
    return replace_matches(reader, "\\p{M}+", "");
}

static bool read_nmt(struct reader *reader, const json_t *settings)
{
    (void)settings;
    return replace_matches(reader, "[\\x{1}-\\x{8}\\x{b}\\x{e}-\\x{1f}\\x{7f}\\x{8f}\\x{9f}]+",
                           "") &&
           replace_matches(reader,
                           "[\\t\\n\\f\\r\\x{1680}\\x{200b}-\\x{200f}\\x{2028}\\x{2029}\\x{2581}"
                           "\\x{feff}\\x{fffd}]",
                           " ");
}

static bool read_bert(struct reader *reader, const json_t *settings)
{
    struct step surround_ideographs = {
        .kind = STEP_SURROUND_MATCHES,
        .pattern = span_of("[\\x{4e00}-\\x{9fff}\\x{3400}-\\x{4dbf}\\x{20000}-\\x{2a6df}"
                           "\\x{2a700}-\\x{2b81f}\\x{2b920}-\\x{2ceaf}\\x{f900}-\\x{faff}"
                           "\\x{2f800}-\\x{2fa1f}]"),
        .text = span_of(" "),
    };
    bool lowercase = is_set(settings, "lowercase");
    bool strip_accents =
        json_field(settings, "strip_accents") ? is_set(settings, "strip_accents") : lowercase;
    if (is_set(settings, "clean_text") &&
        !(replace_matches(reader, "(?![\\t\\n\\r])[\\p{Cc}\\p{Cf}\\p{Co}\\x{fffd}]", "") &&
          replace_matches(reader, "\\s", " ")))
        return false;
    return (!is_set(settings, "handle_chinese_chars") || add(reader, surround_ideographs)) &&
           (!strip_accents || (add(reader, (struct step){.kind = STEP_NFD}) &&
                               replace_matches(reader, "\\p{Mn}+", ""))) &&
           (!lowercase || add(reader, (struct step){.kind = STEP_LOWERCASE}));
}

static bool read_precompiled(struct reader *reader, const json_t *settings)
{
    struct span base64 = text_of(settings, "precompiled_charsmap");
    char *bytes = xmalloc(base64.length + 1);
    int length =
        EVP_DecodeBlock((uint8_t *)bytes, (const uint8_t *)base64.data, (int)base64.length);
    struct span map = {bytes, length > 0 ? (size_t)length : 0};
    bool ok = character_map_is_valid(map)
                  ? add(reader, (struct step){.kind = STEP_CHARACTER_MAP, .pattern = map})
                  : fail(reader->err, ERR_INVALID, "precompiled_charsmap is damaged");
    free(bytes);
    return ok;
}

const struct component normalizers[] = {
    {"BertNormalizer", read_bert},
    {"ByteLevel", read_plain},
    {"Lowercase", read_plain},
    {"NFC", read_plain},
    {"NFD", read_plain},
    {"NFKC", read_plain},
    {"NFKD", read_plain},
    {"Nmt", read_nmt},
    {"Precompiled", read_precompiled},
    {"Prepend", read_prepend},
    {"Replace", read_replace},
    {"Strip", read_strip},
    {"StripAccents", read_strip_accents},
    {0},
};
