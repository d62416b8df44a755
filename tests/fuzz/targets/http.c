/* http.c - the `bytes` of a connection, read at once and in pieces, which has to be the same. */
#include <string.h>

#include "api/http/reader.h"
#include "base/memory.h"
#include "base/size.h"
#include "tests/fuzz/input.h"

/* Reads one request, and returns how many bytes it took. */
static size_t read_request(struct http_reader *reader, struct span bytes, size_t piece_bytes)
{
    size_t used = 0;
    http_reader_reset(reader);
    while (reader->state == READING_GOES_ON && used < bytes.length) {
        size_t offered = MIN(piece_bytes, bytes.length - used);
        size_t taken = http_reader_feed(reader, bytes.data + used, offered);
        require(taken == offered || (taken < offered && reader->state != READING_GOES_ON));
        used += taken;
    }
    if (reader->state == READING_REFUSED) {
        explained(false, &reader->error);
        require(reader->status >= 400);
    }
    return used;
}

static bool are_equal(const struct buffer *a, const struct buffer *b)
{
    return a->length == b->length && memcmp(buffer_text(a), buffer_text(b), a->length) == 0;
}

static void require_same_request(const struct http_reader *a, const struct http_reader *b)
{
    require(a->method == b->method && a->keeps_alive == b->keeps_alive);
    require(are_equal(&a->path, &b->path) && are_equal(&a->query, &b->query));
    require(are_equal(&a->body, &b->body));
    static const char *const names[] = {"Host", "Authorization", "Content-Length", "Expect"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *one = http_reader_header(a, names[i]), *other = http_reader_header(b, names[i]);
        require(one && other ? strcmp(one, other) == 0 : one == other);
        require(!one || !strpbrk(one, "\r\n"));
    }
}

void fuzz(const struct input *input)
{
    struct span rest = input_part(input, "bytes");
    size_t piece_bytes = 1 + input_part(input, "piece").length;
    struct http_reader whole = {0}, cut = {0};
    while (rest.length > 0) {
        size_t used = read_request(&whole, rest, rest.length);
        size_t used_in_pieces = read_request(&cut, rest, piece_bytes);
        require(whole.state == cut.state);
        if (whole.state != READING_IS_WHOLE)
            break;
        require(used > 0 && used == used_in_pieces);
        require_same_request(&whole, &cut);
        rest = (struct span){rest.data + used, rest.length - used};
    }
    http_reader_reset(&whole);
    http_reader_reset(&cut);
}
