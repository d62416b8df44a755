#include "text/tokenizer/oniguruma.h"

#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "text/tokenizer/steps.h"

/* Those of Unicode 9, which are the ones that the library's UnicodeScripts knows. */
// clang-format off
const char *const unicode_scripts[] = {
    "Adlam", "Ahom", "Anatolian_hieroglyphs", "Arabic", "Armenian", "Avestan", "Balinese",
    "Bamum", "Bassa_vah", "Batak", "Bengali", "Bhaiksuki", "Bopomofo", "Brahmi", "Braille",
    "Buginese", "Buhid", "Canadian_aboriginal", "Carian", "Caucasian_albanian", "Chakma", "Cham",
    "Cherokee", "Common", "Coptic", "Cuneiform", "Cypriot", "Cyrillic", "Deseret", "Devanagari",
    "Duployan", "Egyptian_hieroglyphs", "Elbasan", "Ethiopic", "Georgian", "Glagolitic",
    "Gothic", "Grantha", "Greek", "Gujarati", "Gurmukhi", "Han", "Hangul", "Hanunoo", "Hatran",
    "Hebrew", "Hiragana", "Imperial_aramaic", "Inherited", "Inscriptional_pahlavi",
    "Inscriptional_parthian", "Javanese", "Kaithi", "Kannada", "Katakana", "Kayah_li",
    "Kharoshthi", "Khmer", "Khojki", "Khudawadi", "Lao", "Latin", "Lepcha", "Limbu", "Linear_a",
    "Linear_b", "Lisu", "Lycian", "Lydian", "Mahajani", "Malayalam", "Mandaic", "Manichaean",
    "Marchen", "Meetei_mayek", "Mende_kikakui", "Meroitic_cursive", "Meroitic_hieroglyphs",
    "Miao", "Modi", "Mongolian", "Mro", "Multani", "Myanmar", "Nabataean", "New_tai_lue", "Newa",
    "Nko", "Ogham", "Ol_chiki", "Old_hungarian", "Old_italic", "Old_north_arabian", "Old_permic",
    "Old_persian", "Old_south_arabian", "Old_turkic", "Oriya", "Osage", "Osmanya",
    "Pahawh_hmong", "Palmyrene", "Pau_cin_hau", "Phags_pa", "Phoenician", "Psalter_pahlavi",
    "Rejang", "Runic", "Samaritan", "Saurashtra", "Sharada", "Shavian", "Siddham", "SignWriting",
    "Sinhala", "Sora_sompeng", "Sundanese", "Syloti_nagri", "Syriac", "Tagalog", "Tagbanwa",
    "Tai_le", "Tai_tham", "Tai_viet", "Takri", "Tamil", "Tangut", "Telugu", "Thaana", "Thai",
    "Tibetan", "Tifinagh", "Tirhuta", "Ugaritic", "Vai", "Warang_citi", "Yi",
    NULL,
};
// clang-format on

/* From 10.40 on, PCRE2 takes a bare name to include the punctuation that a script shares. */
#if PCRE2_MINOR >= 40
#define SCRIPT_PROPERTY "sc="
#else
#define SCRIPT_PROPERTY ""
#endif

#define NESTING_LIMIT 16

/* The escapes that mean other characters in PCRE2. A capital letter means the complement. */
static const struct {
    char letter, capital;
    const char *characters;
} shorthands[] = {
    {'s', 'S', "\\t-\\r\\x{85}\\p{Z}"},
    {'w', 'W', WORD_CHARACTERS},
    {'h', 'H', "0-9a-fA-F"},
};

struct translator {
    struct span rest;
    unsigned depth;
};

static bool take(struct translator *translator, const char *text)
{
    bool found = span_starts_with(translator->rest, span_of(text));
    if (found)
        translator->rest = span_part(translator->rest, strlen(text), translator->rest.length);
    return found;
}

static void copy(struct translator *translator, size_t length, struct buffer *out)
{
    buffer_append(out, translator->rest.data, length);
    translator->rest = span_part(translator->rest, length, translator->rest.length);
}

static bool copy_script(struct translator *translator, struct buffer *out)
{
    struct span rest = translator->rest;
    if (!span_starts_with(rest, span_of("\\p{")) && !span_starts_with(rest, span_of("\\P{")))
        return false;
    size_t start = 3 + (rest.length > 3 && rest.data[3] == '^');
    for (const char *const *name = unicode_scripts; *name; name++) {
        size_t end = start + strlen(*name);
        if (end < rest.length && rest.data[end] == '}' &&
            strncasecmp(rest.data + start, *name, end - start) == 0) {
            buffer_printf(out, "%.*s" SCRIPT_PROPERTY "%s", (int)start, rest.data, *name);
            translator->rest = span_part(rest, end, rest.length);
            return true;
        }
    }
    return false;
}

/* A byte or an escape, as it is written both inside a class and outside. */
static void copy_item(struct translator *translator, struct buffer *out)
{
    struct span rest = translator->rest;
    if (rest.length >= 6 && take(translator, "\\u")) {
        buffer_append_text(out, "\\x{");
        copy(translator, 4, out);
        buffer_append_byte(out, '}');
    } else if (!copy_script(translator, out)) {
        copy(translator, rest.data[0] == '\\' && rest.length > 1 ? 2 : 1, out);
    }
}

/* The characters of the shorthand that comes next, or NULL. */
static const char *take_shorthand(struct translator *translator, bool *negated)
{
    for (size_t i = 0; i < COUNT_OF(shorthands); i++) {
        *negated = take(translator, (char[]){'\\', shorthands[i].capital, '\0'});
        if (*negated || take(translator, (char[]){'\\', shorthands[i].letter, '\0'}))
            return shorthands[i].characters;
    }
    return NULL;
}

/* ---- Classes. Oniguruma's can nest and intersect, which PCRE2 must do with groups. */

/* The union of a class's members up to its end or an "&&". */
struct members {
    struct buffer plain;  /* the inside of a class */
    struct buffer others; /* patterns for one character, each after a "|" */
};

static void translate_class(struct translator *translator, struct buffer *out);

static void read_member(struct translator *translator, struct members *members)
{
    bool negated = false;
    const char *shorthand = take_shorthand(translator, &negated);
    size_t posix_end = span_starts_with(translator->rest, span_of("[:"))
                           ? span_find(translator->rest, 2, span_of(":]"))
                           : SIZE_MAX;
    if (shorthand && negated) {
        buffer_printf(&members->others, "|[^%s]", shorthand);
    } else if (shorthand) {
        buffer_append_text(&members->plain, shorthand);
    } else if (posix_end <= strlen("[:^xdigit")) {
        copy(translator, posix_end + 2, &members->plain);
    } else if (take(translator, "[")) {
        buffer_append_byte(&members->others, '|');
        translate_class(translator, &members->others);
    } else if (members->plain.length == 0 && take(translator, "^")) {
        buffer_append_text(&members->plain, "\\^");
    } else {
        copy_item(translator, &members->plain);
    }
}

static void append_union(const struct members *members, struct buffer *out)
{
    if (members->plain.length > 0)
        buffer_printf(out, "(?>[%s]%s)", members->plain.data, buffer_text(&members->others));
    else
        buffer_printf(out, "(?>(?!)%s)", buffer_text(&members->others));
}

/* After the opening bracket. A class that is not closed, or nests too deep, leaves a bracket open.
 */
static void translate_class(struct translator *translator, struct buffer *out)
{
    if (++translator->depth > NESTING_LIMIT)
        translator->rest.length = 0;
    bool negated = take(translator, "^"), closed = false;
    struct members members = {0};
    struct buffer conditions = {0};
    if (take(translator, "]"))
        buffer_append_text(&members.plain, "\\]");
    while (translator->rest.length > 0 && !(closed = take(translator, "]"))) {
        if (!take(translator, "&&")) {
            read_member(translator, &members);
            continue;
        }
        buffer_append_text(&conditions, "(?=");
        append_union(&members, &conditions);
        buffer_append_byte(&conditions, ')');
        buffer_truncate(&members.plain, 0);
        buffer_truncate(&members.others, 0);
    }
    if (!closed) {
        buffer_append_text(out, "([");
    } else if (conditions.length + members.others.length == 0) {
        buffer_printf(out, "[%s%s]", negated ? "^" : "", buffer_text(&members.plain));
    } else {
        buffer_printf(out, "(?:%s%s", negated ? "(?!" : "", buffer_text(&conditions));
        append_union(&members, out);
        buffer_append_text(out, negated ? ")(?s:.))" : ")");
    }
    buffer_free(&members.plain);
    buffer_free(&members.others);
    buffer_free(&conditions);
    translator->depth--;
}

void oniguruma_translate(struct buffer *out, struct span pattern)
{
    struct translator translator = {.rest = pattern};
    while (translator.rest.length > 0) {
        bool negated = false;
        const char *shorthand = take_shorthand(&translator, &negated);
        if (shorthand) {
            /* Outside a class, Oniguruma also counts Latin-1's superscripts and fractions as \w. */
            bool is_word = strcmp(shorthand, WORD_CHARACTERS) == 0;
            buffer_printf(out, "[%s%s%s]", negated ? "^" : "", shorthand,
                          is_word ? "\\x{b2}\\x{b3}\\x{b9}\\x{bc}-\\x{be}" : "");
        } else if (take(&translator, "[")) {
            translate_class(&translator, out);
        } else if (take(&translator, "(?m")) {
            buffer_append_text(out, "(?s"); /* in Ruby's syntax it lets a dot match a newline */
        } else {
            copy_item(&translator, out);
        }
    }
}
