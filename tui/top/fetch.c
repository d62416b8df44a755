#include "tui/top/fetch.h"

#include <curl/curl.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "tui/client/importing.h"
#include "tui/top/input/actions.h"
#include "tui/top/sources.h"

#define ROUND_US 500000
/* This and ROUND_US together are the longest time between two tries. */
#define QUESTION_TIMEOUT_MS 4000
#define SHORTEST_GAP_US 20000 /* before the same question is asked again */
#define GATHER_US 15000       /* how long an answer waits for others, to share their frame */

struct line {
    struct client *client;
    struct transfer *transfer; /* NULL when idle */
    json_t *question;          /* the last one asked, while its source is wanted */
    int64_t asked_us;
};

struct errand {
    struct fetcher *fetcher;
    struct action *action; /* the console's; the thread only reads it */
    struct client *client;
    pthread_t thread;
    atomic_bool finished;
    json_t *reply;
    struct error err;
    struct errand *next;
};

struct fetcher {
    const struct address *address;
    CURLM *multi;
    struct line lines[SOURCE_COUNT];
    struct errand *errands;
    atomic_bool closing;
    int64_t round_us; /* when this round began */
    int64_t draw_us;  /* when answers that are not drawn yet must be, or 0 */
    int64_t wake_us;
};

/* ---- Actions */

static void *run_errand(void *context)
{
    struct errand *errand = context;
    const struct action *action = errand->action;
    json_t *arguments = json_deep_copy(action->arguments);
    errand->reply = action->source
                        ? import_start(errand->client, action->source, arguments,
                                       (struct import_watch){0}, &errand->err)
                        : client_post(errand->client, action->path, arguments, &errand->err);
    errand->finished = true;
    curl_multi_wakeup(errand->fetcher->multi);
    return NULL;
}

static void errand_free(struct errand *errand)
{
    client_close(errand->client);
    json_decref(errand->reply);
    free(errand);
}

static void start_errand(struct fetcher *fetcher, struct console *console, struct action *action)
{
    struct errand *errand = xcalloc(1, sizeof *errand);
    errand->fetcher = fetcher;
    errand->action = action;
    errand->client = client_open(fetcher->address);
    client_set_cancel(errand->client, &fetcher->closing);
    action->sent = true;
    if (pthread_create(&errand->thread, NULL, run_errand, errand) == 0) {
        errand->next = fetcher->errands;
        fetcher->errands = errand;
        return;
    }
    error_set(&errand->err, ERR_MEMORY, "", "no thread could be started, so nothing was sent");
    actions_conclude(console, action, NULL, &errand->err);
    errand_free(errand);
}

static bool exchange_actions(struct fetcher *fetcher, struct console *console)
{
    for (struct action *action = console->actions, *next; action; action = next) {
        next = action->next;
        if (!action->sent)
            start_errand(fetcher, console, action);
    }
    bool concluded = false;
    for (struct errand **link = &fetcher->errands, *errand; (errand = *link);) {
        if (!errand->finished) {
            link = &errand->next;
            continue;
        }
        *link = errand->next;
        pthread_join(errand->thread, NULL);
        actions_conclude(console, errand->action, errand->reply, &errand->err);
        errand_free(errand);
        concluded = true;
    }
    return concluded;
}

/* ---- Questions */

static void ask_if_due(struct fetcher *fetcher, const struct console *console, enum source source)
{
    struct line *line = &fetcher->lines[source];
    if (line->transfer)
        return;
    json_t *question = source_question(console, source);
    bool due = question && (line->asked_us + source_rest_us(source) < fetcher->round_us ||
                            source_is_urgent(console, source, question, line->question));
    bool too_soon =
        json_equal(question, line->question) && console->now_us < line->asked_us + SHORTEST_GAP_US;
    if (due && too_soon)
        fetcher->wake_us = MIN(fetcher->wake_us, line->asked_us + SHORTEST_GAP_US);
    if (question && (!due || too_soon)) {
        json_decref(question);
        return;
    }
    json_decref(line->question);
    line->question = question;
    if (!question)
        return;
    line->asked_us = console->now_us;
    line->transfer =
        client_begin_get(line->client, fetcher->multi, source_path(source), json_incref(question));
}

static json_t *end_transfer(struct fetcher *fetcher, struct line *line, CURLcode result,
                            struct error *err)
{
    json_t *reply = client_end_get(line->transfer, fetcher->multi, result, err);
    line->transfer = NULL;
    return reply;
}

static void collect_answers(struct fetcher *fetcher, struct console *console)
{
    int count;
    curl_multi_perform(fetcher->multi, &count);
    for (const CURLMsg *message; (message = curl_multi_info_read(fetcher->multi, &count));) {
        char *transfer;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &transfer);
        enum source source = 0;
        while ((char *)fetcher->lines[source].transfer != transfer)
            source++;
        struct line *line = &fetcher->lines[source];
        struct error err;
        json_t *reply = end_transfer(fetcher, line, message->data.result, &err);
        bool awaited =
            source == SOURCE_ADAPTERS && !list_is_complete(&console->lists[console->view]);
        source_answer(console, source, line->question, reply, &err);
        if (awaited)
            fetcher->draw_us = console->now_us;
        else if (!fetcher->draw_us)
            fetcher->draw_us = console->now_us + GATHER_US;
    }
}

bool fetcher_exchange(struct fetcher *fetcher, struct console *console)
{
    bool concluded = exchange_actions(fetcher, console);
    collect_answers(fetcher, console);
    if (concluded || console->now_us >= fetcher->round_us + ROUND_US)
        fetcher->round_us = console->now_us;
    fetcher->wake_us = fetcher->round_us + ROUND_US;

    int busy = 0, running = 0;
    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        ask_if_due(fetcher, console, source);
        busy += fetcher->lines[source].transfer != NULL;
    }
    /* Sent now, so that the daemon works while the frame is drawn. */
    curl_multi_perform(fetcher->multi, &running);
    if (running < busy)
        fetcher->wake_us = console->now_us;
    bool draw = concluded || (fetcher->draw_us && (!busy || console->now_us >= fetcher->draw_us));
    if (draw)
        fetcher->draw_us = 0;
    else if (fetcher->draw_us)
        fetcher->wake_us = MIN(fetcher->wake_us, fetcher->draw_us);
    return draw;
}

void fetcher_wait(struct fetcher *fetcher, const int *descriptors, unsigned count)
{
    struct curl_waitfd *watched = xcalloc(count, sizeof *watched);
    for (unsigned i = 0; i < count; i++)
        watched[i] = (struct curl_waitfd){.fd = descriptors[i], .events = CURL_WAIT_POLLIN};
    int64_t left_us = MAX(fetcher->wake_us - clock_now_us(), 0);
    curl_multi_poll(fetcher->multi, watched, count, (int)((left_us + 999) / 1000), NULL);
    free(watched);
}

/* ---- Life */

struct fetcher *fetcher_open(const struct address *address)
{
    struct fetcher *fetcher = xcalloc(1, sizeof *fetcher);
    fetcher->address = address;
    fetcher->multi = curl_multi_init();
    curl_multi_setopt(fetcher->multi, CURLMOPT_MAXCONNECTS, (long)SOURCE_COUNT);
    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        fetcher->lines[source].client = client_open(address);
        client_set_timeout(fetcher->lines[source].client, QUESTION_TIMEOUT_MS);
    }
    return fetcher;
}

void fetcher_close(struct fetcher *fetcher)
{
    fetcher->closing = true;
    while (fetcher->errands) {
        struct errand *errand = fetcher->errands;
        fetcher->errands = errand->next;
        pthread_join(errand->thread, NULL);
        errand_free(errand);
    }
    for (struct line *line = fetcher->lines; line < fetcher->lines + SOURCE_COUNT; line++) {
        struct error ignored;
        if (line->transfer)
            end_transfer(fetcher, line, CURLE_ABORTED_BY_CALLBACK, &ignored);
        client_close(line->client);
        json_decref(line->question);
    }
    curl_multi_cleanup(fetcher->multi);
    free(fetcher);
}
