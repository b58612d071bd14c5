// Runs a WorkflowDef by Conductor's rules, with canned answers for models, people and tools.
// Reads {definition, prompt, answers} and prints {output, ran}. `answers` maps a task's reference
// name, or a tool's name, to its outputs in order.
const vm = require('vm');

const given = JSON.parse(require('fs').readFileSync(0, 'utf8'));
const ran = [];
const SECRETS = {WIND_KEY: 'the-wind-key'};

class Ended {
  constructor(output) { this.output = output; }
}

function resolve(value, scope) {
  if (Array.isArray(value)) return value.map((item) => resolve(item, scope));
  if (value && typeof value === 'object') {
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, resolve(item, scope)]));
  }
  if (typeof value !== 'string') return value;
  const find = (path) => path.split('.').reduce((held, key) => held?.[key], scope) ?? null;
  const whole = value.match(/^\$\{([^}]*)\}$/);
  if (whole) return find(whole[1]);
  return value.replace(/\$\$\{|\$\{([^}]*)\}/g, (_, path) => (path === undefined ? '${' : find(path)));
}

// A server hands a script Java collections, which look like this.
function hosted(value) {
  if (!value || typeof value !== 'object') return value;
  if (Array.isArray(value)) {
    const items = value.map(hosted);
    return {iterator() {}, [Symbol.iterator]: () => items[Symbol.iterator]()};
  }
  const methods = {keySet: () => hosted(Object.keys(value)), get: (key) => hosted(value[key])};
  return new Proxy({}, {get: (_, key) => (Object.hasOwn(methods, key) ? methods[key] : hosted(value[key]))});
}

function evaluate(expression, inputs) {
  const copy = structuredClone(inputs);
  return structuredClone(vm.runInNewContext(expression, {$: given.hosted ? hosted(copy) : copy}) ?? null);
}

function answer(task) {
  const queue = given.answers[task.taskReferenceName] ?? given.answers[task.name];
  if (!queue) throw new Error(`No answer for ${task.taskReferenceName}`);
  return queue.length > 1 ? queue.shift() : queue[0];
}

function perform(task, scope) {
  const inputs = resolve(task.inputParameters, scope);
  const name = task.taskReferenceName;
  const all = (tasks) => tasks.forEach((each) => perform(each, scope));
  const {expression, ...shown} = inputs;
  ran.push({name, type: task.type, inputs: shown, retries: task.retryCount});
  const kinds = {
    INLINE: () => ({result: evaluate(expression, inputs)}),
    SET_VARIABLE: () => Object.assign(scope.workflow.variables, inputs),
    SWITCH: () => all(task.decisionCases[evaluate(task.expression, inputs)] ?? task.defaultCase),
    FORK_JOIN: () => task.forkTasks.forEach(all),
    FORK_JOIN_DYNAMIC: () => {
      const forked = inputs[task.dynamicForkTasksParam];
      scope.forked = forked.map((each) => each.taskReferenceName);
      if (scope.forked.some((each) => !inputs[task.dynamicForkTasksInputParamName][each])) throw Error(name);
      all(forked);
    },
    JOIN: () => Object.fromEntries((task.joinOn ?? scope.forked).map((each) => [each, scope[each].output])),
    SUB_WORKFLOW: () => run(task.subWorkflowParam.workflowDefinition, inputs),
    TERMINATE: () => { throw new Ended(inputs.workflowOutput); },
    DO_WHILE: () => {
      for (let iteration = 1; ; iteration++) {
        all(task.loopOver);
        const seen = Object.fromEntries(Object.keys(inputs).map((each) => [each, scope[each]?.output]));
        if (!evaluate(task.loopCondition, {...seen, [name]: {iteration}})) return {iteration};
      }
    },
  };
  scope[name] = {output: (kinds[task.type] ?? answer)(task)};
}

function run(definition, input) {
  const scope = {workflow: {input, variables: {...definition.variables}, secrets: SECRETS}};
  try {
    definition.tasks.forEach((task) => perform(task, scope));
  } catch (thrown) {
    if (thrown instanceof Ended) return thrown.output;
    throw thrown;
  }
  return resolve(definition.outputParameters, scope);
}

console.log(JSON.stringify({output: run(given.definition, {prompt: given.prompt, media: []}), ran}));
