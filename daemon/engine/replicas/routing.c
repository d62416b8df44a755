/* A request goes where its adapters are, because a second copy takes a swap and then room that
 * another adapter could have had. It goes elsewhere when it could start there and not at home, or
 * when home is much busier. That loads the adapter there too, so one that is in demand spreads by
 * itself, and shrinks again as its idle copies are evicted. Among equals, a new adapter goes where
 * there is the most room for it. */
#include "engine/replicas/routing.h"

/* "Much busier": by more than this many requests plus a quarter. */
#define SPREAD_MARGIN 3

static uint32_t cost(const struct prospect *prospect)
{
    return prospect->requests + (prospect->must_load ? SPREAD_MARGIN + prospect->requests / 4 : 0);
}

static bool is_better(const struct prospect *one, const struct prospect *other)
{
    if (one->standing != other->standing)
        return one->standing < other->standing;
    if (cost(one) != cost(other))
        return cost(one) < cost(other);
    if (one->must_load != other->must_load)
        return other->must_load;
    return one->must_load && one->room_pages > other->room_pages;
}

uint32_t routing_choose(const struct prospect *prospects, uint32_t count)
{
    uint32_t best = count;
    for (uint32_t i = 0; i < count; i++)
        if (prospects[i].standing != STANDING_OUT &&
            (best == count || is_better(&prospects[i], &prospects[best])))
            best = i;
    return best;
}
