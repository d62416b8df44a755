#include "tui/top/terminal.h"

#define NCURSES_WIDECHAR 1
#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <term.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/os/environment.h"

#define ESCAPE_DELAY_MS 25
#define CTRL_L 12
#define CTRL_Z 26
#define KEY_PASTE_START (KEY_MAX + 1000)
#define KEY_PASTE_END (KEY_MAX + 1001)

enum descriptor {
    KEYBOARD,
    SIGNALS,
};

struct terminal {
    SCREEN *screen;
    int descriptors[TERMINAL_DESCRIPTORS];
    sigset_t earlier_mask;
    bool colour;
    bool pasting;
    int ending_signal;
    struct canvas shown; /* what ncurses holds; only cells that differ are given to it again */
};

bool terminal_check(struct error *err)
{
    int status;
    bool usable = isatty(STDIN_FILENO) && isatty(STDOUT_FILENO) &&
                  setupterm(NULL, STDOUT_FILENO, &status) == OK;
    if (usable) {
        usable = tigetstr("cup") != NULL;
        del_curterm(cur_term);
    }
    return usable || fail(err, ERR_INVALID,
                          "top needs a terminal that can move its cursor (see TERM); in a script, "
                          "use `loractl --json status`");
}

bool terminal_has_utf8(void)
{
    return strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
}

void terminal_size(int *width, int *height)
{
    *width = COLS;
    *height = LINES;
}

const int *terminal_descriptors(const struct terminal *terminal)
{
    return terminal->descriptors;
}

/* ---- Entering and leaving */

/* The terminal then marks pasted text, so that it is never taken for commands. */
static void bracket_pastes(bool on)
{
    fputs(on ? "\033[?2004h" : "\033[?2004l", stdout);
    fflush(stdout);
}

static void leave(void)
{
    endwin();
    bracket_pastes(false);
}

static void leave_and_crash(int number)
{
    leave();
    raise(number);
}

static void take_signals(struct terminal *terminal)
{
    static const int expected[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        sigaddset(&set, expected[i]);
    sigprocmask(SIG_BLOCK, &set, &terminal->earlier_mask);
    terminal->descriptors[SIGNALS] = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);

    struct sigaction last_words = {.sa_handler = leave_and_crash, .sa_flags = SA_RESETHAND}, set_by;
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        if (sigaction(crashes[i], NULL, &set_by) == 0 && set_by.sa_handler == SIG_DFL)
            sigaction(crashes[i], &last_words, NULL);
}

static bool start_colours(void)
{
    static const short colours[HUE_COUNT] = {
        [HUE_WEIGHTS] = COLOR_BLUE,   [HUE_WORKSPACE] = COLOR_WHITE, [HUE_ADAPTERS] = COLOR_GREEN,
        [HUE_KV] = COLOR_MAGENTA,     [HUE_CACHED] = COLOR_CYAN,     [HUE_KEY] = COLOR_CYAN,
        [HUE_WAITING] = COLOR_YELLOW, [HUE_FAILED] = COLOR_RED,
    };
    if (variable("NO_COLOR") || !has_colors() || start_color() != OK || use_default_colors() != OK)
        return false;
    for (int hue = 1; hue < HUE_COUNT; hue++)
        init_pair(hue, colours[hue], -1);
    return true;
}

struct terminal *terminal_open(bool mouse)
{
    struct terminal *terminal = xcalloc(1, sizeof *terminal);
    terminal->descriptors[KEYBOARD] = STDIN_FILENO;
    take_signals(terminal);
    setlocale(LC_CTYPE, "");
    use_tioctl(true); /* A stale LINES or COLUMNS must not outweigh the real size. */
    terminal->screen = newterm(NULL, stdout, stdin);
    terminal->colour = start_colours();
    raw();
    noecho();
    nodelay(stdscr, true);
    keypad(stdscr, true);
    curs_set(0);
    set_escdelay(ESCAPE_DELAY_MS);
    define_key("\033[200~", KEY_PASTE_START);
    define_key("\033[201~", KEY_PASTE_END);
    bracket_pastes(true);
    mouseinterval(0);
    if (mouse)
        mousemask(BUTTON1_PRESSED | BUTTON1_RELEASED | BUTTON4_PRESSED | BUTTON5_PRESSED, NULL);
    return terminal;
}

int terminal_close(struct terminal *terminal)
{
    int ending_signal = terminal->ending_signal;
    leave();
    delscreen(terminal->screen);
    close(terminal->descriptors[SIGNALS]);
    static const int caught_by_ncurses[] = {SIGINT, SIGTERM, SIGTSTP};
    for (size_t i = 0; i < COUNT_OF(caught_by_ncurses); i++)
        signal(caught_by_ncurses[i], SIG_DFL);
    sigprocmask(SIG_SETMASK, &terminal->earlier_mask, NULL);
    canvas_free(&terminal->shown);
    free(terminal);
    return ending_signal;
}

/* ---- Input */

static int start_afresh(struct terminal *terminal)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row && size.ws_col)
        resize_term(size.ws_row, size.ws_col);
    terminal->shown.width = 0;
    clearok(curscr, true);
    return TERMINAL_RESIZED;
}

/* In raw mode it falls to us to stop the rest of the job on Ctrl-Z, or the shell would not return.
 */
static int suspend(struct terminal *terminal, bool whole_job)
{
    leave();
    if (whole_job)
        kill(0, SIGTSTP);
    raise(SIGSTOP);
    refresh();
    bracket_pastes(true);
    start_afresh(terminal);
    return TERMINAL_RESUMED;
}

static int handle_signal(struct terminal *terminal, int number)
{
    if (number == SIGWINCH)
        return start_afresh(terminal);
    if (number == SIGTSTP)
        return suspend(terminal, false);
    terminal->ending_signal = number;
    return TERMINAL_ENDED;
}

/* Events that arrive together, as a tap's press and release do, come as one KEY_MOUSE. 0 when none
 * is left that the console has a use for. */
static int read_mouse(struct input *out)
{
    for (MEVENT event; getmouse(&event) == OK;) {
        out->x = event.x;
        out->y = event.y;
        if (event.bstate & BUTTON4_PRESSED)
            return PRESS_WHEEL_UP;
        if (event.bstate & BUTTON5_PRESSED)
            return PRESS_WHEEL_DOWN;
        if (event.bstate & BUTTON1_PRESSED)
            return PRESS_CLICK;
    }
    return 0;
}

/* The rest of a sequence that ncurses does not know, whose letters must not run commands. */
static int read_escape(void)
{
    int next = getch();
    if (next != '[' && next != 'O') {
        if (next != ERR)
            ungetch(next);
        return PRESS_ESCAPE;
    }
    while ((next = getch()) != ERR && next < '@')
        continue;
    return PRESS_OTHER;
}

static int translate(struct terminal *terminal, int code, struct input *out)
{
    static const int keys[][2] = {
        {KEY_UP, PRESS_UP},         {KEY_DOWN, PRESS_DOWN},
        {KEY_LEFT, PRESS_LEFT},     {KEY_RIGHT, PRESS_RIGHT},
        {KEY_PPAGE, PRESS_PAGE_UP}, {KEY_NPAGE, PRESS_PAGE_DOWN},
        {KEY_HOME, PRESS_HOME},     {KEY_END, PRESS_END},
        {KEY_BTAB, PRESS_BACK_TAB}, {KEY_BACKSPACE, PRESS_BACKSPACE},
        {'\b', PRESS_BACKSPACE},    {KEY_ENTER, PRESS_ENTER},
        {'\r', PRESS_ENTER},
    };
    if (code == KEY_PASTE_START || code == KEY_PASTE_END) {
        terminal->pasting = code == KEY_PASTE_START;
        return 0;
    }
    out->pasted = terminal->pasting && code != PRESS_CTRL_C;
    if (out->pasted)
        return code < 256 ? code : 0;
    if (code == KEY_MOUSE)
        return read_mouse(out);
    if (code == CTRL_Z || code == KEY_SUSPEND)
        return suspend(terminal, true);
    if (code == CTRL_L || code == KEY_RESIZE)
        return start_afresh(terminal);
    if (code == PRESS_ESCAPE)
        return read_escape();
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] == code)
            return keys[i][1];
    return code < 256 ? code : PRESS_OTHER;
}

static bool has_hung_up(void)
{
    struct pollfd keyboard = {.fd = STDIN_FILENO};
    return poll(&keyboard, 1, 0) > 0;
}

bool terminal_read(struct terminal *terminal, struct input *out)
{
    *out = (struct input){0};
    struct signalfd_siginfo received;
    if (read(terminal->descriptors[SIGNALS], &received, sizeof received) == sizeof received)
        out->key = handle_signal(terminal, (int)received.ssi_signo);
    if (!out->key)
        out->key = read_mouse(out);
    for (int code; !out->key && (code = getch()) != ERR;)
        out->key = translate(terminal, code, out);
    if (!out->key && has_hung_up())
        out->key = handle_signal(terminal, SIGHUP);
    return out->key != 0;
}

/* ---- Output */

static void put_cell(const struct terminal *terminal, int x, int y, const struct cell *cell)
{
    attr_t attributes = (cell->style & BOLD ? A_BOLD : 0) |
                        (cell->style & REVERSE ? A_REVERSE : 0) |
                        (cell->style & FAINT && terminal->colour ? A_DIM : 0);
    cchar_t character;
    setcchar(&character, cell->text, attributes, terminal->colour ? cell->style & HUE_MASK : 0,
             NULL);
    mvadd_wch(y, x, &character);
}

void terminal_show(struct terminal *terminal, const struct canvas *canvas)
{
    struct canvas *shown = &terminal->shown;
    if (shown->width != canvas->width || shown->height != canvas->height) {
        canvas_reset(shown, canvas->width, canvas->height);
        erase();
    }
    size_t line_bytes = canvas->width * sizeof *canvas->cells;
    for (int y = 0; y < canvas->height; y++) {
        size_t start = (size_t)y * canvas->width;
        if (memcmp(&shown->cells[start], &canvas->cells[start], line_bytes) == 0)
            continue;
        memcpy(&shown->cells[start], &canvas->cells[start], line_bytes);
        for (int x = 0; x < canvas->width; x++)
            if (*canvas->cells[start + x].text)
                put_cell(terminal, x, y, &canvas->cells[start + x]);
    }
    refresh();
}
