/* execute.c - statements. */
#include "text/jinja/evaluate.h"
#include "text/jinja/print.h"

static void assign(struct run *run, struct scope *scope, const struct node *target,
                   struct value value);

static void unpack(struct run *run, struct scope *scope, const struct node *targets,
                   struct list values)
{
    size_t count = 0;
    for (const struct node *target = targets; target; target = target->next, count++)
        if (count < values.count)
            assign(run, scope, target, values.items[count]);
    if (count != values.count)
        run_fail(run, ERR_INVALID, "cannot unpack %zu values into %zu names", values.count, count);
}

static void assign(struct run *run, struct scope *scope, const struct node *target,
                   struct value value)
{
    if (target->kind == NODE_NAME) {
        dict_put(run, &scope->variables, value_string(target->name), value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(run, scope, target->items, value_items(run, value));
    } else if (target->kind == NODE_ATTRIBUTE) {
        struct value owner = evaluate(run, scope, target->left);
        if (owner.kind != VALUE_NAMESPACE)
            value_refuse(run, owner, "a namespace to set an attribute of");
        dict_put(run, owner.dict, value_string(target->name), value);
    } else {
        run_fail(run, ERR_INVALID, "only a name or an attribute of a namespace can be set");
    }
}

/* What one pass of a loop sets is gone in the next. */
static void start_pass(struct run *run, struct scope *pass, const struct node *loop,
                       struct value item)
{
    pass->variables.keys.count = 0;
    pass->variables.values.count = 0;
    assign(run, pass, loop->left, item);
}

static struct list loop_items(struct run *run, struct scope *pass, const struct node *node,
                              struct value source)
{
    struct list items = value_items(run, source);
    if (!node->condition)
        return items;
    struct list kept = {0};
    for (size_t i = 0; i < items.count; i++) {
        start_pass(run, pass, node, items.items[i]);
        if (value_is_true(evaluate(run, pass, node->condition)))
            list_add(run, &kept, items.items[i]);
    }
    return kept;
}

/* Jinja runs the "else" unless some pass reached the end of the body. */
static enum flow execute_for(struct run *run, struct scope *scope, const struct node *node,
                             struct value source, unsigned depth)
{
    struct scope *pass = scope_new(run, scope);
    struct loop *loop = run_allocate(run, sizeof *loop);
    *loop = (struct loop){
        .items = loop_items(run, pass, node, source), .depth = depth, .node = node, .scope = scope};
    bool completed = false;
    enum flow flow = FLOW_ON;
    for (size_t i = 0; i < loop->items.count && flow != FLOW_BREAK; i++) {
        loop->index = i;
        start_pass(run, pass, node, loop->items.items[i]);
        dict_put(run, &pass->variables, value_string(span_of("loop")),
                 (struct value){.kind = VALUE_LOOP, .loop = loop});
        flow = execute(run, pass, node->body);
        completed |= flow == FLOW_ON;
    }
    if (completed || !node->otherwise)
        return FLOW_ON;
    return execute(run, scope_new(run, scope), node->otherwise);
}

struct value execute_loop_again(struct run *run, const struct loop *outer, struct value items)
{
    if (!outer->node->recursive)
        run_fail(run, ERR_INVALID, "only a loop that is marked 'recursive' can be called");
    size_t begin = capture_begin(run);
    execute_for(run, outer->scope, outer->node, items, outer->depth + 1);
    return value_string(capture_end(run, begin));
}

/* The values are computed outside the new scope, so one cannot use another. */
static enum flow execute_with(struct run *run, struct scope *scope, const struct node *node)
{
    struct scope *inner = scope_new(run, scope);
    for (const struct node *set = node->items; set; set = set->next)
        assign(run, inner, set->left, evaluate(run, scope, set->right));
    return execute(run, inner, node->body);
}

static enum flow execute_one(struct run *run, struct scope *scope, const struct node *node)
{
    switch (node->kind) {
    case NODE_OUTPUT:
        emit_value(run, evaluate(run, scope, node->left));
        return FLOW_ON;
    case NODE_IF:
        return execute(run, scope,
                       value_is_true(evaluate(run, scope, node->condition)) ? node->body
                                                                            : node->otherwise);
    case NODE_FOR:
        return execute_for(run, scope, node, evaluate(run, scope, node->right), 0);
    case NODE_SET:
        assign(run, scope, node->left, evaluate(run, scope, node->right));
        return FLOW_ON;
    case NODE_WITH:
        return execute_with(run, scope, node);
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

enum flow execute(struct run *run, struct scope *scope, const struct node *body)
{
    run_enter(run);
    enum flow flow = FLOW_ON;
    for (; body && flow == FLOW_ON; body = body->next)
        flow = execute_one(run, scope, body);
    run_leave(run);
    return flow;
}
