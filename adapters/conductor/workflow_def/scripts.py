"""The JavaScript inside a WorkflowDef. Each script reads its task's inputs from `$`.

Conductor expands `${…}` in a script's text, and again in the tasks that a script emits. So no script
contains `${`, and text from a model is escaped before it is emitted.
"""

import json

from perdure.core.base import Json

_HELPERS = {
    # On a server, inputs are Java maps and lists, which JavaScript cannot enumerate or serialise.
    "plain": """
function plain(value) {
  if (value === undefined || value === null) return null;
  if (typeof value !== 'object') return value;
  var isMap = typeof value.keySet === 'function';
  if (!isMap && (Array.isArray(value) || typeof value.iterator === 'function')) {
    return Array.from(value).map(plain);
  }
  var keys = isMap ? Array.from(value.keySet()) : Object.keys(value);
  return Object.fromEntries(keys.map(function (key) {
    return [key, plain(isMap ? value.get(key) : value[key])];
  }));
}""",
    "text": """
function text(value) {
  value = plain(value);
  return value === null ? '' : typeof value === 'string' ? value : JSON.stringify(value);
}""",
    "own": """
function own(object, key) {
  return object && Object.prototype.hasOwnProperty.call(object, key) ? object[key] : null;
}""",
    "parsed": """
function parsed(value) {
  value = plain(value);
  try { return typeof value === 'string' ? JSON.parse(value) : value; } catch (error) { return null; }
}""",
    "literal": r"""
function literal(value) {
  return JSON.parse(JSON.stringify(value).replace(/\$(?=\{)/g, '$$$$'));
}""",
}


def script(body: str, **constants: Json) -> str:
    """One expression that runs `body`, with the helpers that it calls and with `constants` as variables."""
    used = [name for name in _HELPERS if f"{name}(" in body]
    used += ["plain"] if "plain" not in used and {"text", "parsed"} & set(used) else []
    values = (
        f"var {name} = {json.dumps(value)};".replace("$", "\\u0024") for name, value in constants.items()
    )
    lines = (*(_HELPERS[name].strip() for name in used), *values, body.strip())
    return "(function () {\n" + "\n".join(lines) + "\n})()"


HAS_CALLS = "return (plain($.toolCalls) || []).length > 0 ? 'tool_call' : 'none';"

ENRICH = r"""
var mcp = typeof $['mcpConfig'] === 'undefined' ? null : plain($['mcpConfig']);
function request(tool, args) {
  var rest = Object.assign({}, args);
  var uri = tool.url.replace(/(\$?)\{([A-Za-z_][\w.-]*)\}/g, function (whole, reference, name) {
    if (reference) return whole;
    delete rest[name];
    var filled = text(own(args, name));
    if (/^\.*$/.test(filled)) throw new Error('The argument ' + name + ' cannot stand in a URL.');
    return encodeURIComponent(filled);
  });
  var hasBody = ['GET', 'HEAD', 'DELETE', 'OPTIONS'].indexOf(tool.method) < 0;
  Object.keys(hasBody ? {} : rest).forEach(function (name) {
    [].concat(rest[name] === null ? [] : rest[name]).forEach(function (value) {
      uri += (uri.indexOf('?') < 0 ? '?' : '&') + encodeURIComponent(name) + '=';
      uri += encodeURIComponent(text(value));
    });
  });
  return Object.assign(hasBody ? {body: literal(rest)} : {}, {
    uri: uri, method: tool.method, headers: tool.headers, accept: tool.accept.join(', '),
    contentType: tool.contentType, connectionTimeOut: 30000, readTimeOut: tool.timeoutMs
  });
}
function work(name, args) {
  if (own(http, name)) return {type: 'HTTP', inputParameters: {http_request: request(http[name], args)}};
  if (workers.indexOf(name) >= 0) {
    var state = {_agent_state: plain($.agentState) || {}};
    return {type: 'SIMPLE', inputParameters: literal(Object.assign({}, args, state))};
  }
  if (!own(mcp, name)) throw new Error('There is no tool named ' + name + '.');
  return {type: 'CALL_MCP_TOOL', inputParameters: {
    mcpServer: mcp[name].mcpServer, method: name, arguments: literal(args), headers: mcp[name].headers
  }};
}
var tasks = (plain($.toolCalls) || []).map(function (call, index) {
  var task = {
    name: call.name, taskReferenceName: call.taskReferenceName || 'call_' + index,
    optional: true, retryCount: gated.indexOf(call.name) < 0 ? 2 : 0
  };
  try {
    return Object.assign(task, work(call.name, call.inputParameters || {}));
  } catch (error) {
    return Object.assign(task, {type: 'INLINE', inputParameters: {
      evaluatorType: 'graaljs', expression: '$' + '.error', error: literal('Not run. ' + error.message)
    }});
  }
});
var inputs = Object.fromEntries(tasks.map(function (task) { return [task.taskReferenceName, {}]; }));
return {dynamicTasks: tasks, dynamicTasksInputs: inputs};
"""

MERGE_STATE = """
var state = new Map(Object.entries(plain($.currentState) || {}));
Object.values(plain($.joinOutput) || {}).forEach(function (output) {
  Object.entries(own(output, '_state_updates') || {}).forEach(function (update) {
    var held = state.get(update[0]), value = update[1];
    if (Array.isArray(held) && Array.isArray(value)) {
      var seen = held.map(function (item) { return JSON.stringify(item); });
      value = held.concat(value.filter(function (item) { return seen.indexOf(JSON.stringify(item)) < 0; }));
    }
    state.set(update[0], value);
  });
});
return {mergedState: Object.fromEntries(state)};
"""

CHECK_APPROVAL = """
var calls = plain($.tool_calls) || [];
return {needs_approval: calls.some(function (call) { return gated.indexOf(call.name) >= 0; })};
"""

VALIDATE_APPROVAL = """
var reply = plain($.human_output);
var extra = reply && typeof reply === 'object' && !Array.isArray(reply) ? reply : {approved: reply};
var word = text(extra.approved).trim().toLowerCase(), reason = text(extra.reason), raw = text(reply);
var yes = ['true', 'yes', 'y', 'approve', 'approved'].indexOf(word) >= 0;
var no = ['false', 'no', 'n', 'reject', 'rejected', 'deny', 'denied'].indexOf(word) >= 0;
delete extra.approved;
delete extra.reason;
return {needs_normalize: !yes && !no, approved: yes, reason: reason, extra: extra, raw: raw};
"""

DECIDE_APPROVAL = """
var read = plain($.validated), verdict = read.needs_normalize ? parsed($.normalized) || {} : read;
return {approved: verdict.approved === true, reason: read.reason || text(verdict.reason), extra: read.extra};
"""

FEEDBACK = """
var extra = plain($.extra) || {};
var lines = Object.keys(extra).filter(function (key) {
  return ['', '{}', '[]'].indexOf(text(extra[key])) < 0;
}).map(function (key) { return key + ': ' + text(extra[key]); });
if (text($.reason)) lines.unshift(text($.reason));
return lines.length ? 'Feedback from the reviewer: ' + lines.join('; ') : '';
"""

MCP_PREPARE = """
var tools = declared.slice(), config = new Map(), listings = plain($.discovered);
servers.forEach(function (server, index) {
  (listings[index] || []).forEach(function (tool) {
    var isTaken = tools.some(function (other) { return other.name === tool.name; });
    if (isTaken || (server.toolNames && server.toolNames.indexOf(tool.name) < 0)) return;
    tools.push({
      name: tool.name, type: 'CALL_MCP_TOOL', description: tool.description || '',
      inputSchema: tool.inputSchema || {type: 'object', properties: {}}
    });
    config.set(tool.name, {mcpServer: server.mcpServer, headers: server.headers});
  });
});
return {
  tools: tools, mcpConfig: Object.fromEntries(config), needsFilter: tools.length > most,
  catalog: tools.map(function (tool) { return tool.name + ': ' + tool.description; }).join('\\n')
};
"""

MCP_RESOLVE = """
var tools = plain($.tools), names = own(parsed($.chosen), 'tools');
var chosen = tools.filter(function (tool) { return Array.isArray(names) && names.indexOf(tool.name) >= 0; });
return {tools: chosen.length ? chosen.slice(0, most) : tools, mcpConfig: plain($.mcpConfig)};
"""

_CHOICE = r"""
var said = text(%s), tidy = said.replace(/^[\s"'`*.]+|[\s"'`*.]+$/g, '').toLowerCase();
var choice = choices.indexOf(said) >= 0 ? said : choices.find(function (name) {
  return name.toLowerCase() === tidy;
}) || choices[0];
"""

CHOOSE = _CHOICE % "$.choice" + "return choice;"

ANNOTATE = (
    _CHOICE % "$.choice"
    + r"return text($.conversation) + (choice === 'DONE' ? '' : '\n\n[coordinator -> ' + choice + ']');"
)

APPEND_TURN = r"return text($.conversation) + '\n\n[' + speaker + ']: ' + text($.response);"

COERCE = "return text($.raw);"

AGGREGATE = r"""
var results = plain($.agentResults);
var answers = names.map(function (name) { return [name, text(own(results, name))]; });
var lines = answers.filter(function (answer) { return answer[1]; }).map(function (answer) {
  return '[' + answer[0] + ']: ' + answer[1];
});
return {result: lines.join('\n\n'), subResults: Object.fromEntries(answers)};
"""


def while_calling(loop: str, llm: str, max_turns: int) -> str:
    """A loop condition: repeat, up to `max_turns`, while the model calls tools or is cut off by length."""
    return script(
        f"var reply = plain($.{llm}) || {{}};\n"
        "var wantsMore = (reply.toolCalls || []).length > 0 ||\n"
        "  ['LENGTH', 'MAX_TOKENS'].indexOf(reply.finishReason) >= 0;\n"
        f"return $.{loop}['iteration'] < {max_turns} && wantsMore;"
    )


def while_choosing(loop: str, router: str, max_turns: int, choices: list[str]) -> str:
    """A loop condition: repeat, up to `max_turns`, until the router chooses DONE."""
    going_on = f"return $.{loop}['iteration'] < {max_turns} && choice !== 'DONE';"
    return script(_CHOICE % f"$.{router}['result']" + going_on, choices=choices)
