/* top.c - `loractl top`: the loop that joins the terminal, the daemon and the console's state. */
#include <signal.h>

#include "base/os/clock.h"
#include "tui/commands/runners.h"
#include "tui/top/draw/draw.h"
#include "tui/top/fetch.h"
#include "tui/top/input/keys.h"
#include "tui/top/sources.h"
#include "tui/top/terminal.h"

#define FIRST_ANSWER_TIMEOUT_MS 5000

static bool advance(struct console *console)
{
    int width, height;
    terminal_size(&width, &height);
    return console_advance(console, clock_now_us(), width, height);
}

/* `canvas` is the frame that the user is looking at. True when anything was read. */
static bool read_input(struct terminal *terminal, struct console *console,
                       const struct canvas *canvas)
{
    bool any = false;
    for (struct input input; !console->quitting && terminal_read(terminal, &input); any = true) {
        if (input.key == TERMINAL_RESUMED && !console->stale)
            console->heard_us = clock_now_us(); /* The silence was ours. */
        if (input.key == TERMINAL_ENDED)
            console->quitting = true;
        advance(console);
        if (input.key < TERMINAL_RESIZED)
            keys_dispatch(console, canvas, &input);
    }
    return any;
}

static void watch(struct terminal *terminal, struct fetcher *fetcher, struct console *console,
                  bool ascii)
{
    struct canvas canvas = {.ascii = ascii || !terminal_has_utf8()};
    while (!console->quitting) {
        bool changed = read_input(terminal, console, &canvas) || !canvas.cells;
        changed |= advance(console);
        changed |= fetcher_exchange(fetcher, console);
        if (changed) {
            advance(console);
            draw_frame(&canvas, console);
            terminal_show(terminal, &canvas);
        }
        if (!console->quitting)
            fetcher_wait(fetcher, terminal_descriptors(terminal), TERMINAL_DESCRIPTORS);
    }
    canvas_free(&canvas);
}

bool run_top(struct invocation *invocation, struct error *err)
{
    if (invocation->options[OPTION_JSON])
        return fail_usage(invocation, err, "top prints no JSON; use `loractl --json status`");
    if (!terminal_check(err)) {
        invocation->misused = true;
        return false;
    }
    client_set_timeout(invocation->client, FIRST_ANSWER_TIMEOUT_MS);
    json_t *status = client_get(invocation->client, source_path(SOURCE_STATUS), NULL, err);
    /* The console opens on a daemon that is still starting, and waits for it. */
    if (!status && err->code != ERR_UNAVAILABLE)
        return false;

    /* A reconnection must not find another daemon at the other default socket. */
    struct address address = invocation->address;
    if (!address.url)
        address.socket = client_target(invocation->client);

    struct console console;
    console_init(&console, clock_now_us());
    json_t *question = source_question(&console, SOURCE_STATUS);
    source_answer(&console, SOURCE_STATUS, question, status, err);
    json_decref(question);

    struct terminal *terminal = terminal_open(!invocation->options[OPTION_NO_MOUSE]);
    struct fetcher *fetcher = fetcher_open(&address);
    watch(terminal, fetcher, &console, invocation->options[OPTION_ASCII]);
    int ending_signal = terminal_close(terminal);
    fetcher_close(fetcher);
    console_free(&console);
    if (ending_signal)
        raise(ending_signal);
    return true;
}
