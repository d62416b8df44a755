#include "tests/unit/unit.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/output/stop.h"

static bool feed(struct stop_matcher *matcher, const char *text, struct buffer *out)
{
    return stop_matcher_feed(matcher, text, strlen(text), out);
}

static void test_text_is_held_only_while_it_could_be_a_stop(void **state)
{
    (void)state;
    struct stop_matcher *matcher = stop_matcher_new(false);
    stop_matcher_add(matcher, "", 0);
    stop_matcher_add(matcher, "\nUser:", 6);
    struct buffer out = {0};

    assert_false(feed(matcher, "Hi\nUs", &out));
    assert_string_equal(buffer_text(&out), "Hi");
    assert_false(feed(matcher, "ually\n", &out));
    assert_string_equal(buffer_text(&out), "Hi\nUsually");
    assert_int_equal(stop_matcher_matched(matcher), -1);
    assert_true(feed(matcher, "User: more", &out));
    assert_true(feed(matcher, "and more", &out));
    stop_matcher_flush(matcher, &out);
    assert_string_equal(buffer_text(&out), "Hi\nUsually");
    assert_int_equal(stop_matcher_matched(matcher), 1);

    buffer_free(&out);
    stop_matcher_free(matcher);
}

/* Two letters make overlaps common. */
static void fill(char *text, size_t length, unsigned *seed)
{
    for (size_t i = 0; i < length; i++)
        text[i] = "ab"[rand_r(seed) % 2];
    text[length] = '\0';
}

/* By plain search: the string that ends first, and of those the longest. */
static int first_to_end(const char *text, char stops[][8], int count, size_t *end)
{
    int best = -1;
    *end = strlen(text);
    for (int i = 0; i < count; i++) {
        const char *found = strstr(text, stops[i]);
        size_t found_end = found ? (size_t)(found - text) + strlen(stops[i]) : SIZE_MAX;
        if (found_end < *end ||
            (found_end == *end && (best < 0 || strlen(stops[i]) > strlen(stops[best])))) {
            best = i;
            *end = found_end;
        }
    }
    return best;
}

static void test_result_does_not_depend_on_how_the_text_is_cut(void **state)
{
    (void)state;
    for (unsigned round = 0, seed = 1; round < 5000; round++) {
        bool include_stop = round % 2;
        struct stop_matcher *matcher = stop_matcher_new(include_stop);
        char stops[3][8];
        for (size_t i = 0; i < COUNT_OF(stops); i++) {
            fill(stops[i], 3 + rand_r(&seed) % 5, &seed);
            stop_matcher_add(matcher, stops[i], strlen(stops[i]));
        }
        char text[25];
        fill(text, sizeof text - 1, &seed);

        struct buffer out = {0};
        for (size_t at = 0, length = 0; text[at]; at += length) {
            length = rand_r(&seed) % 5;
            length = MIN(length, strlen(text + at));
            stop_matcher_feed(matcher, text + at, length, &out);
        }
        stop_matcher_flush(matcher, &out);

        size_t end = 0;
        int expected = first_to_end(text, stops, COUNT_OF(stops), &end);
        text[expected < 0 || include_stop ? end : end - strlen(stops[expected])] = '\0';
        assert_int_equal(stop_matcher_matched(matcher), expected);
        assert_string_equal(buffer_text(&out), text);
        buffer_free(&out);
        stop_matcher_free(matcher);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_text_is_held_only_while_it_could_be_a_stop),
        cmocka_unit_test(test_result_does_not_depend_on_how_the_text_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
