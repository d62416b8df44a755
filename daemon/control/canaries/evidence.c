#include "control/canaries/evidence.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

#define FALSE_ALARM_CHANCE 0.001 /* in a whole trial, over all symptoms */
#define TOLERATED_RATIO 1.25     /* of how often the canary and the live version show a symptom */
#define MOST_WEALTH 1e12

#define RECENT_REQUESTS 500
#define FEWEST_REQUESTS 10 /* on each side, before anything is judged by them */
#define FEWEST_WITNESSES 20
#define TENANT_MEMORY_MS 3600000
#define NOTICEABLE_US 20000

#define STREAK_REQUESTS 30
#define STREAK_LIVE_SHARE 0.05

/* Each bet gains fastest where the canary shows the symptom so many times as often. */
static const double bet_ratios[BET_COUNT] = {2.5, 6, 50};

static const struct {
    double least_gap; /* between the versions' shares; less is no cause to roll back */
    const char *title, *predicate;
} symptoms[] = {
    [SYMPTOM_ERROR] = {0.02, "more errors", "failed"},
    [SYMPTOM_CUT_OFF] = {0.10, "more replies cut off", "were cut off by length"},
    [SYMPTOM_LONG] = {0.25, "longer output", "got over twice the usual length"},
    [SYMPTOM_SHORT] = {0.25, "shorter output", "got nothing or a tenth of the usual length"},
    [SYMPTOM_SLOW] = {0.25, "higher latency", "took over twice the usual time"},
};

static uint64_t replies_of(const struct arm *arm)
{
    return arm->recent.requests - arm->errors;
}

/* A plain mean up to RECENT_REQUESTS values, and an exponential one from there. */
static void move_mean(double *mean, double value, uint64_t count)
{
    *mean += (value - *mean) / (double)MIN(count, RECENT_REQUESTS);
}

/* ---- Adding a request */

/* "Usual" is the geometric mean of the live version's latest replies. */
static void diagnose(const struct evidence *evidence, const struct observation *seen,
                     bool has[SYMPTOM_COUNT])
{
    has[SYMPTOM_ERROR] = seen->failed;
    if (seen->failed || replies_of(&evidence->live) < FEWEST_REQUESTS)
        return;
    double usual_tokens = exp(evidence->log_tokens), usual_us = exp(evidence->log_generating_us);
    bool asked_for_less = seen->asked_limit && seen->asked_limit < round(usual_tokens);
    has[SYMPTOM_CUT_OFF] = seen->cut_off && !asked_for_less;
    has[SYMPTOM_LONG] = seen->output_tokens > 2 * usual_tokens + 2;
    has[SYMPTOM_SHORT] = !seen->cut_off && seen->output_tokens <= fmax(usual_tokens / 10, 1);
    has[SYMPTOM_SLOW] = (double)seen->generating_us > 2 * usual_us + NOTICEABLE_US;
}

static void count_recent(struct recent *recent, const bool has[SYMPTOM_COUNT])
{
    recent->requests++;
    for (int symptom = 0; symptom < SYMPTOM_COUNT; symptom++)
        move_mean(&recent->shares[symptom], has[symptom], recent->requests);
}

/* A new tenant takes the place of the one that has been silent longest. */
static void count_tenant(struct evidence *evidence, const struct observation *seen,
                         const bool has[SYMPTOM_COUNT])
{
    struct tenant_side *side = evidence->tenants;
    for (struct tenant_side *other = side; other < evidence->tenants + WATCHED_TENANTS; other++) {
        if (other->recent.requests && other->tenant == seen->tenant) {
            side = other;
            break;
        }
        if (other->last_ms < side->last_ms)
            side = other;
    }
    if (side->tenant != seen->tenant)
        *side = (struct tenant_side){.tenant = seen->tenant};
    side->last_ms = seen->time_ms;
    count_recent(&side->recent, has);
}

/* A session that is mistaken for another is only left out, whichever side it is on. Once half of
 * the bits are set they are cleared, so one session is at most one bet in 4,096. */
static bool is_first_time(struct wager *wager, uint64_t session)
{
    if (session == NO_SESSION)
        return true;
    uint32_t bit = (session >> 32) % SEEN_BITS;
    if (wager->seen[bit / 8] & 1 << bit % 8)
        return false;
    if (++wager->seen_count > SEEN_BITS / 2) {
        memset(wager->seen, 0, sizeof wager->seen);
        wager->seen_count = 1;
    }
    wager->seen[bit / 8] |= 1 << bit % 8;
    return true;
}

/* That a symptom is the canary's, if it shows it `ratio` times as often as the live version. */
static double canary_chance(double share, double ratio)
{
    return ratio * share / (ratio * share + 1 - share);
}

/* Each bet has a stake of 1, and brings 1/(n(n+1)) of it in at round n. So a canary that turns bad
 * after a good week has no week of losses to make up. */
static void play_round(struct wager *wager, const struct draw *draw)
{
    double n = (double)++wager->rounds, fair = canary_chance(draw->share, TOLERATED_RATIO);
    for (int bet = 0; bet < BET_COUNT; bet++) {
        double believed = canary_chance(draw->share, bet_ratios[bet]);
        double gain = draw->to_canary ? believed / fair : (1 - believed) / (1 - fair);
        wager->wealth[bet] = fmin((wager->wealth[bet] + 1 / (n * (n + 1))) * gain, MOST_WEALTH);
    }
}

static void follow_streak(struct streak *streak, const struct draw *draw, bool has)
{
    if (!draw->to_canary) {
        streak->live_requests += streak->requests > 0;
        streak->live_cases += streak->requests > 0 && has;
        return;
    }
    if (!has) {
        *streak = (struct streak){0};
        return;
    }
    streak->requests++;
    streak->share = draw->share;
    for (uint32_t i = 0; i < streak->session_count; i++)
        if (streak->sessions[i] == draw->session)
            return;
    if (streak->session_count < STREAK_SESSIONS)
        streak->sessions[streak->session_count++] = draw->session;
}

void evidence_add(struct evidence *evidence, const struct draw *draw,
                  const struct observation *seen)
{
    bool has[SYMPTOM_COUNT] = {0};
    diagnose(evidence, seen, has);
    uint64_t session = seen->unloadable ? NO_SESSION : draw->session;
    for (int symptom = 0; draw->guarded && symptom < SYMPTOM_COUNT; symptom++) {
        if (has[symptom] && is_first_time(&evidence->wagers[symptom], session))
            play_round(&evidence->wagers[symptom], draw);
        follow_streak(&evidence->streaks[symptom], draw, has[symptom]);
    }

    struct arm *arm = draw->to_canary ? &evidence->canary : &evidence->live;
    count_recent(&arm->recent, has);
    if (draw->to_canary)
        count_tenant(evidence, seen, has);
    arm->errors += seen->failed;
    if (seen->failed)
        return;
    arm->cut_off += seen->cut_off;
    arm->output_tokens += seen->output_tokens;
    arm->first_token_us += (double)seen->first_token_us;
    arm->total_us += (double)seen->total_us;
    if (draw->to_canary)
        return;
    move_mean(&evidence->log_tokens, log(fmax(seen->output_tokens, 1)), replies_of(arm));
    move_mean(&evidence->log_generating_us, log(fmax((double)seen->generating_us, 1)),
              replies_of(arm));
}

/* ---- Judging */

/* A client can invent sessions, but not keys. So if the tenant with most of the symptom is left out
 * and the others have sent enough to tell, they must see it too. */
static bool is_one_tenants(const struct evidence *evidence, enum symptom symptom, int64_t now_ms)
{
    double requests = 0, cases = 0, worst_requests = 0, worst_cases = 0;
    for (int i = 0; i < WATCHED_TENANTS; i++) {
        const struct tenant_side *side = &evidence->tenants[i];
        if (now_ms - side->last_ms > TENANT_MEMORY_MS)
            continue;
        double own_requests = (double)MIN(side->recent.requests, RECENT_REQUESTS);
        double own_cases = own_requests * side->recent.shares[symptom];
        requests += own_requests;
        cases += own_cases;
        if (own_cases > worst_cases) {
            worst_requests = own_requests;
            worst_cases = own_cases;
        }
    }
    return requests - worst_requests >= FEWEST_WITNESSES &&
           (cases - worst_cases) / (requests - worst_requests) <
               evidence->live.recent.shares[symptom] + symptoms[symptom].least_gap / 2;
}

static bool is_proven(const struct wager *wager)
{
    double wealth = 0;
    for (int bet = 0; bet < BET_COUNT; bet++)
        wealth += wager->wealth[bet];
    return wealth >= SYMPTOM_COUNT * BET_COUNT / FALSE_ALARM_CHANCE;
}

/* It has to last long enough for the canary's other sessions to have had their turns, so that one
 * client's burst is not taken for all. Lengths and times may be one session's habit. */
static bool is_unbroken(const struct streak *streak, enum symptom symptom)
{
    double live_requests = (double)streak->live_requests;
    return streak->requests >= STREAK_REQUESTS &&
           live_requests >= STREAK_REQUESTS * fmax((1 - streak->share) / streak->share, 1) &&
           (double)streak->live_cases <= STREAK_LIVE_SHARE * live_requests &&
           (symptom == SYMPTOM_ERROR || streak->session_count == STREAK_SESSIONS);
}

char *evidence_verdict(const struct evidence *evidence, int64_t now_ms)
{
    const struct recent *live = &evidence->live.recent, *canary = &evidence->canary.recent;
    if (MIN(live->requests, canary->requests) < FEWEST_REQUESTS)
        return NULL;
    for (int symptom = 0; symptom < SYMPTOM_COUNT; symptom++)
        if ((is_proven(&evidence->wagers[symptom]) ||
             is_unbroken(&evidence->streaks[symptom], symptom)) &&
            canary->shares[symptom] >= live->shares[symptom] + symptoms[symptom].least_gap &&
            !is_one_tenants(evidence, symptom, now_ms))
            return xasprintf("%s; %.0f%% of its recent requests %s, against %.0f%% of the live "
                             "version's (after %" PRIu64 " and %" PRIu64 " requests)",
                             symptoms[symptom].title, 100 * canary->shares[symptom],
                             symptoms[symptom].predicate, 100 * live->shares[symptom],
                             canary->requests, live->requests);
    return NULL;
}

/* ---- Showing */

static json_t *mean_of(double sum, uint64_t count)
{
    return count ? json_finite(round(sum / (double)count * 1e4) / 1e4) : json_null();
}

json_t *arm_json(const struct arm *arm, uint32_t version)
{
    uint64_t replies = replies_of(arm);
    json_t *shown = json_object();
    json_put_count(shown, "version", version);
    json_put_count(shown, "requests", arm->recent.requests);
    json_put_count(shown, "errors", arm->errors);
    json_put(shown, "error_share", mean_of((double)arm->errors, arm->recent.requests));
    json_put(shown, "mean_first_token_ms", mean_of(arm->first_token_us / 1000, replies));
    json_put(shown, "mean_duration_ms", mean_of(arm->total_us / 1000, replies));
    json_put(shown, "mean_output_tokens", mean_of(arm->output_tokens, replies));
    json_put(shown, "cut_off_share", mean_of((double)arm->cut_off, replies));
    return shown;
}
