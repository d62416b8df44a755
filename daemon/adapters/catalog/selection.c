/* selection.c - what a request holds of the versions that it runs with. */
#include <stdlib.h>

#include "adapters/catalog/state.h"

const struct selected *selection_heaviest(const struct selection *selection)
{
    const struct selected *heaviest = &selection->terms[0];
    for (uint32_t i = 1; i < selection->count; i++)
        if (selection->terms[i].weight > heaviest->weight)
            heaviest = &selection->terms[i];
    return heaviest;
}

bool selection_text(const struct selection *selection, struct model_text *out, struct error *err)
{
    return content_text(selection_heaviest(selection)->content, out, err);
}

void selection_free(struct selection *selection)
{
    for (uint32_t i = 0; i < selection->count; i++) {
        struct selected *term = &selection->terms[i];
        internals_of(term->content)->selections--;
        content_release(term->content);
        free(term->name);
        free(term->label);
        free(term->restricted_source);
    }
    free(selection->terms);
    free(selection->label);
    *selection = (struct selection){0};
}
