#include "text/jinja/evaluate.h"

#include "text/jinja/builtins/builtins.h"

struct scope *scope_new(struct run *run, struct scope *parent)
{
    struct scope *scope = run_allocate(run, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static struct value look_up(struct run *run, const struct scope *scope, struct span name)
{
    for (; scope; scope = scope->parent) {
        run_spend(run, 1);
        const struct value *found = dict_find(run, &scope->variables, value_string(name));
        if (found)
            return *found;
    }
    const struct builtin *function = find_builtin(jinja_functions, name);
    return function ? (struct value){.kind = VALUE_BUILTIN, .builtin = function}
                    : value_undefined(name);
}

static void add_keyword(struct run *run, struct dict *keywords, struct span name,
                        struct value value)
{
    if (dict_find(run, keywords, value_string(name)))
        run_fail(run, ERR_INVALID, "the argument '%.*s' is given twice", SPAN_ARGS(name));
    dict_put(run, keywords, value_string(name), value);
}

static void unpack(struct run *run, struct list *positional, struct value source)
{
    struct list items = value_items(run, source);
    for (size_t i = 0; i < items.count; i++)
        list_add(run, positional, items.items[i]);
}

static void spread(struct run *run, struct dict *keywords, struct value source)
{
    if (source.kind != VALUE_DICT)
        value_refuse(run, source, "a dict after **");
    for (size_t i = 0; i < source.dict->keys.count; i++)
        add_keyword(run, keywords, value_as_text(run, source.dict->keys.items[i]),
                    source.dict->values.items[i]);
}

static struct arguments evaluate_items(struct run *run, struct scope *scope,
                                       const struct node *node)
{
    struct arguments arguments = {0};
    for (const struct node *item = node->items; item; item = item->next) {
        if (item->kind == NODE_KEYWORD)
            add_keyword(run, &arguments.keywords, item->name, evaluate(run, scope, item->right));
        else if (item->kind == NODE_UNPACK)
            unpack(run, &arguments.positional, evaluate(run, scope, item->left));
        else if (item->kind == NODE_SPREAD)
            spread(run, &arguments.keywords, evaluate(run, scope, item->left));
        else
            list_add(run, &arguments.positional, evaluate(run, scope, item));
    }
    run->line = node->line;
    return arguments;
}

static struct value evaluate_dict(struct run *run, struct scope *scope, const struct node *node)
{
    struct value dict = value_new_dict(run);
    for (const struct node *item = node->items; item; item = item->next->next) {
        struct value key = evaluate(run, scope, item);
        dict_put(run, dict.dict, key, evaluate(run, scope, item->next));
    }
    return dict;
}

static struct value capture(struct run *run, struct scope *scope, const struct node *body)
{
    size_t begin = capture_begin(run);
    execute(run, scope, body);
    return value_string(capture_end(run, begin));
}

/* Each of these takes an argument out of those that are left. */
static bool take_positional(struct list *left, struct value *out)
{
    if (left->count == 0)
        return false;
    *out = *left->items++;
    left->capacity = --left->count;
    return true;
}

static bool take_keyword(struct run *run, struct dict *left, struct span name, struct value *out)
{
    const struct value *found = dict_find(run, left, value_string(name));
    if (!found)
        return false;
    *out = *found;
    for (size_t i = (size_t)(found - left->values.items) + 1; i < left->keys.count; i++) {
        left->keys.items[i - 1] = left->keys.items[i];
        left->values.items[i - 1] = left->values.items[i];
    }
    run_spend(run, left->keys.count);
    left->values.count = --left->keys.count;
    return true;
}

/* Whether the macro takes varargs, kwargs or caller. A declared parameter of the same name takes
 * its place. */
static bool takes_extra(struct run *run, const struct scope *scope, const struct node *macro,
                        enum macro_extra extra, const char *name)
{
    return macro->extras & extra && !dict_find(run, &scope->variables, value_string(span_of(name)));
}

static void bind_extras(struct run *run, struct scope *scope, const struct node *macro,
                        struct arguments left)
{
    if (takes_extra(run, scope, macro, EXTRA_CALLER, "caller")) {
        struct value caller = value_undefined(span_of("caller"));
        take_keyword(run, &left.keywords, span_of("caller"), &caller);
        dict_put(run, &scope->variables, value_string(span_of("caller")), caller);
    }
    if (takes_extra(run, scope, macro, EXTRA_VARARGS, "varargs")) {
        dict_put(run, &scope->variables, value_string(span_of("varargs")),
                 value_list(left.positional, FLAVOR_TUPLE));
        left.positional.count = 0;
    }
    if (takes_extra(run, scope, macro, EXTRA_KWARGS, "kwargs")) {
        struct value keywords = value_new_dict(run);
        *keywords.dict = left.keywords;
        dict_put(run, &scope->variables, value_string(span_of("kwargs")), keywords);
        left.keywords.keys.count = 0;
    }
    if (left.positional.count + left.keywords.keys.count > 0)
        run_fail(run, ERR_INVALID, "the macro '%.*s' is given an argument that it does not take",
                 SPAN_ARGS(macro->name));
}

static struct value call_macro(struct run *run, struct value macro, struct arguments arguments)
{
    struct scope *scope = scope_new(run, macro.closure);
    for (const struct node *parameter = macro.macro->items; parameter;
         parameter = parameter->next) {
        struct value value = value_undefined(parameter->name);
        if (!take_positional(&arguments.positional, &value) &&
            !take_keyword(run, &arguments.keywords, parameter->name, &value) && parameter->right)
            value = evaluate(run, scope, parameter->right);
        dict_put(run, &scope->variables, value_string(parameter->name), value);
    }
    bind_extras(run, scope, macro.macro, arguments);
    return capture(run, scope, macro.macro->body);
}

static struct value call(struct run *run, struct value callee, struct arguments arguments)
{
    if (callee.kind == VALUE_MACRO)
        return call_macro(run, callee, arguments);
    if (callee.kind == VALUE_LOOP && arguments.positional.count == 1 &&
        arguments.keywords.keys.count == 0)
        return execute_loop_again(run, callee.loop, arguments.positional.items[0]);
    if (callee.kind == VALUE_UNDEFINED)
        run_fail(run, ERR_UNSUPPORTED,
                 "the function or method '%.*s' is not supported, or not on this type of value",
                 SPAN_ARGS(callee.text));
    if (callee.kind != VALUE_BUILTIN)
        value_refuse(run, callee, "something to call");
    return call_builtin(run, callee.builtin, callee.receiver ? *callee.receiver : value_none(),
                        arguments);
}

static struct value evaluate_slice(struct run *run, struct scope *scope, const struct node *node,
                                   struct value sequence)
{
    struct value start = evaluate(run, scope, node->items);
    struct value stop = evaluate(run, scope, node->items->next);
    return get_slice(run, sequence, start, stop, evaluate(run, scope, node->items->next->next));
}

/* The nodes that start from the value of their left side. */
static struct value apply(struct run *run, struct scope *scope, const struct node *node,
                          struct value left)
{
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return get_attribute(run, left, node->name);
    case NODE_ITEM:
        return get_item(run, left, evaluate(run, scope, node->right));
    case NODE_SLICE:
        return evaluate_slice(run, scope, node, left);
    case NODE_CALL:
        return call(run, left, evaluate_items(run, scope, node));
    case NODE_FILTER:
    case NODE_TEST: {
        struct arguments arguments = evaluate_items(run, scope, node);
        const struct builtin *builtin = node->kind == NODE_FILTER ? require_filter(run, node->name)
                                                                  : require_test(run, node->name);
        return call_builtin(run, builtin, left, arguments);
    }
    case NODE_SIGN:
        if (!value_is_number(left))
            value_refuse(run, left, "a number after a sign");
        return operate(run, OP_MULTIPLY, left, node->value);
    case NODE_NOT:
        return value_bool(!value_is_true(left));
    case NODE_AND:
    case NODE_OR:
        return value_is_true(left) == (node->kind == NODE_OR) ? left
                                                              : evaluate(run, scope, node->right);
    default:
        return operate(run, node->operation, left, evaluate(run, scope, node->right));
    }
}

static struct value evaluate_node(struct run *run, struct scope *scope, const struct node *node)
{
    switch (node->kind) {
    case NODE_LITERAL:
        return node->value;
    case NODE_NAME:
        return look_up(run, scope, node->name);
    case NODE_LIST:
    case NODE_TUPLE:
        return value_list(evaluate_items(run, scope, node).positional,
                          node->kind == NODE_TUPLE ? FLAVOR_TUPLE : FLAVOR_PLAIN);
    case NODE_DICT:
        return evaluate_dict(run, scope, node);
    case NODE_CAPTURE:
        return capture(run, scope_new(run, scope), node->body);
    case NODE_MACRO:
        return (struct value){.kind = VALUE_MACRO, .macro = node, .closure = scope};
    case NODE_CONDITIONAL:
        if (value_is_true(evaluate(run, scope, node->condition)))
            return evaluate(run, scope, node->left);
        return node->right ? evaluate(run, scope, node->right)
                           : value_undefined(span_of("an if without an else"));
    default:
        return apply(run, scope, node, evaluate(run, scope, node->left));
    }
}

struct value evaluate(struct run *run, struct scope *scope, const struct node *expression)
{
    run->line = expression->line;
    run_enter(run);
    struct value value = evaluate_node(run, scope, expression);
    run_leave(run);
    return value;
}
