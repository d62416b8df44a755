/* mutate.c - changes one part of an input at a time, and keeps JSON well-formed more often than
 * not.
 *
 * Changed bytes seldom get past jansson, which is not ours. So most changes to a JSON part replace,
 * add or remove one value, with keys and strings from the words that the parser's source holds.
 */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "tests/fuzz/input.h"

#define GROWTH_BYTES 256

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size_bytes, size_t most_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size_bytes, size_t most_bytes, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_bytes, const uint8_t *second,
                                 size_t second_bytes, uint8_t *out, size_t most_bytes,
                                 unsigned seed);

static unsigned random_state;

static size_t below(size_t limit)
{
    return limit ? (size_t)rand_r(&random_state) % limit : 0;
}

static void mutate_bytes(struct buffer *buffer)
{
    size_t most_bytes = buffer->length + GROWTH_BYTES;
    uint8_t *bytes = memcpy(xmalloc(most_bytes), buffer_text(buffer), buffer->length);
    size_t length = LLVMFuzzerMutate(bytes, buffer->length, most_bytes);
    buffer_truncate(buffer, 0);
    buffer_append(buffer, bytes, length);
    free(bytes);
}

/* ---- Places in a value */

struct place {
    json_t *parent;
    const char *key; /* NULL in an array */
    size_t index;
    json_t *value; /* NULL when the parent is empty */
};

static size_t child_count(const json_t *value)
{
    return json_object_size(value) + json_array_size(value);
}

/* By a walk from the root, so that a vocabulary gets no more attention than the keys beside it. */
static struct place random_place(json_t *parent)
{
    struct place place = {.parent = parent, .index = below(child_count(parent))};
    void *member = json_object_iter(parent);
    for (size_t i = 0; member && i < place.index; i++)
        member = json_object_iter_next(parent, member);
    place.key = json_object_iter_key(member);
    place.value = member ? json_object_iter_value(member) : json_array_get(parent, place.index);
    bool nests = json_is_object(place.value) || json_is_array(place.value);
    return nests && below(5) ? random_place(place.value) : place;
}

static void replace(struct place place, json_t *value)
{
    if (place.key)
        json_object_set_new(place.parent, place.key, value);
    else
        json_array_set_new(place.parent, place.index, value);
}

static void add_beside(struct place place, const char *key, json_t *value)
{
    if (json_is_object(place.parent))
        json_object_set_new(place.parent, key, value);
    else
        json_array_insert_new(place.parent, place.index, value);
}

static void remove_value(struct place place)
{
    if (place.key)
        json_object_del(place.parent, place.key);
    else
        json_array_remove(place.parent, place.index);
}

/* ---- New values */

static const char *random_word(void)
{
    static json_t *words;
    if (!words) {
        char *path = run_path("words.json");
        words = json_load_file(path, 0, NULL);
        require(json_array_size(words) > 0);
        free(path);
    }
    return json_string_value(json_array_get(words, below(json_array_size(words))));
}

static json_t *random_number(void)
{
    static const double reals[] = {0, -0.0, 0.5, -1.5, 16, 1e-9, 1e-320, 1e19, 4e38, 1e308, -1e308};
    uint64_t near_power = ((uint64_t)1 << below(64)) + below(3) - 1;
    switch (below(4)) {
    case 0:
        return json_real(reals[below(COUNT_OF(reals))]);
    case 1:
        return json_integer((json_int_t)(below(4) ? near_power : -near_power));
    default:
        return json_integer((json_int_t)below(20) - 1);
    }
}

static json_t *random_value(void)
{
    switch (below(10)) {
    case 0:
        return json_null();
    case 1:
    case 2:
        return json_boolean(below(2));
    case 3:
        return below(4) ? json_pack("[o]", random_value()) : json_array();
    case 4: {
        const char *key = random_word();
        return below(4) ? json_pack("{so}", key, random_value()) : json_object();
    }
    case 5:
    case 6:
        return json_string(random_word());
    default:
        return random_number();
    }
}

static json_t *mutated_string(const char *text, size_t length)
{
    struct buffer bytes = {0};
    buffer_append(&bytes, text, length);
    mutate_bytes(&bytes);
    json_t *value = json_bytes(bytes.data, bytes.length);
    buffer_free(&bytes);
    return value;
}

/* Another value of the same type. */
static json_t *varied(const json_t *value)
{
    if (json_is_string(value))
        return below(4) ? mutated_string(json_string_value(value), json_string_length(value))
                        : json_string(random_word());
    if (json_is_integer(value) && below(2))
        return json_integer((json_int_t)((uint64_t)json_integer_value(value) + below(9) - 4));
    if (json_is_boolean(value))
        return json_boolean(json_is_false(value));
    return json_is_number(value) ? random_number() : random_value();
}

/* ---- Changes */

static void copy_under_another_key(struct place place)
{
    json_t *key = mutated_string(place.key ? place.key : "", place.key ? strlen(place.key) : 0);
    json_t *copy = json_deep_copy(place.value);
    if (below(2))
        remove_value(place);
    place.index = MIN(place.index, json_array_size(place.parent));
    add_beside(place, json_string_value(key), copy);
    json_decref(key);
}

static void graft(struct place place, json_t *donor)
{
    struct place from = random_place(donor);
    json_t *copy = json_deep_copy(from.value);
    if (below(3))
        add_beside(place, from.key ? from.key : random_word(), copy);
    else
        replace(place, copy);
}

static void mutate_json(json_t *root)
{
    struct place place = random_place(root);
    size_t choice = below(12);
    if (choice < 4) {
        replace(place, varied(place.value));
    } else if (choice < 7) {
        const char *key = random_word();
        add_beside(place, key, random_value());
    } else if (choice == 7) {
        replace(place, random_value());
    } else if (choice == 8) {
        remove_value(place);
    } else if (choice == 9) {
        copy_under_another_key(place);
    } else {
        graft(place, root);
    }
}

/* NULL unless the text is an object or an array. */
static json_t *parse(struct span text)
{
    return text.data ? json_loadb(text.data, text.length, JSON_ALLOW_NUL, NULL) : NULL;
}

static void write_back(struct buffer *bytes, json_t *root)
{
    buffer_truncate(bytes, 0);
    json_append(bytes, root);
    json_decref(root);
}

/* Frees the input. One that has grown too long is cut. */
static size_t join(struct input *input, uint8_t *out, size_t most_bytes)
{
    struct buffer text = {0};
    for (size_t i = 0; i < input->count; i++) {
        const struct input_part *part = &input->parts[i];
        buffer_printf(&text, "%s@@%s\n", i ? "\n" : "", part->name);
        buffer_append(&text, part->bytes.data, part->bytes.length);
    }
    size_t length = MIN(text.length, most_bytes);
    memcpy(out, buffer_text(&text), length);
    buffer_free(&text);
    input_free(input);
    return length;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size_bytes, size_t most_bytes, unsigned seed)
{
    random_state = seed;
    struct input input = input_split(bytes, size_bytes);
    if (input.count == 0 || below(32) == 0) {
        input_free(&input);
        return LLVMFuzzerMutate(bytes, size_bytes, most_bytes);
    }
    /* The first part, which is the subject, gets half of the changes. */
    struct buffer *part = &input.parts[below(2) ? below(input.count) : 0].bytes;
    json_t *root = below(16) ? parse(span_of_buffer(part)) : NULL;
    if (root) {
        mutate_json(root);
        write_back(part, root);
    } else {
        mutate_bytes(part);
    }
    return join(&input, bytes, most_bytes);
}

static void splice(struct buffer *into, struct span from)
{
    size_t start = below(from.length), length = below(from.length - start + 1);
    size_t at = below(4) ? below(into->length + 1) : into->length;
    struct buffer text = {0};
    buffer_append(&text, buffer_text(into), at);
    buffer_append(&text, from.data + start, length);
    buffer_append(&text, buffer_text(into) + at, into->length - at);
    buffer_free(into);
    *into = text;
}

/* Gives a part of the first input a value or a run of bytes from its namesake in the second. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_bytes, const uint8_t *second,
                                 size_t second_bytes, uint8_t *out, size_t most_bytes,
                                 unsigned seed)
{
    random_state = seed;
    struct input input = input_split(first, first_bytes), other = input_split(second, second_bytes);
    struct input_part *part = &input.parts[below(2) ? below(input.count) : 0];
    struct span from = input.count ? input_part(&other, part->name) : (struct span){0};
    if (!from.data) {
        input_free(&input);
        input_free(&other);
        return 0;
    }
    json_t *donor = parse(from), *root = donor ? parse(span_of_buffer(&part->bytes)) : NULL;
    if (root) {
        graft(random_place(root), donor);
        write_back(&part->bytes, root);
    } else {
        splice(&part->bytes, from);
    }
    json_decref(donor);
    input_free(&other);
    return join(&input, out, most_bytes);
}
