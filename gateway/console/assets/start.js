// The dialogs that begin a run: a new one, or a fork of another.

import { get, post, runPath } from "./api.js";
import { fill, h } from "./dom.js";
import { dialog, field, notice, option, remembered, runLink, sentence } from "./widgets.js";

const TITLE = "Start a run";

export async function startDialog(chosen = remembered("agent"), sessionId = "") {
  const agents = await get("agents").catch((error) => error);
  if (document.querySelector("dialog")) return;
  if (agents instanceof Error) return dialog({ title: TITLE }, notice("bad", sentence(agents.message)));
  if (!agents.length) {
    return dialog({ title: TITLE, text: "No worker has served an agent yet. Start one with `perdure worker MODULE`." });
  }
  const agent = h("select", agents.map(({ name }) => option(name, name, name === chosen)));
  const prompt = h("textarea", { rows: 5, autofocus: true, placeholder: "What should it do?", dir: "auto" });
  const isJson = h("input", { type: "checkbox" });
  const session = h("input", { value: sessionId });
  const context = h("textarea.mono", { rows: 2, placeholder: '{"tenant": "acme"}', spellcheck: "false" });
  const limit = h("input", { type: "number", min: 0, step: "any" });
  const warning = h("div.problem");

  function checkWorker() {
    const absent = "No worker is up for this agent. The run will wait until you start one with `perdure worker`.";
    fill(warning, !agents[agent.selectedIndex].has_worker && notice("warn", sentence(absent)));
  }

  // Sending the same form again, after an answer was lost, finds the same run.
  const keys = new Map();
  async function send() {
    const given = {
      agent: agent.value,
      prompt: prompt.value,
      is_json: isJson.checked,
      session_id: session.value,
      context: context.value,
      cost_usd: limit.value ? limit.valueAsNumber : null,
    };
    const same = JSON.stringify(given);
    if (!keys.has(same)) keys.set(same, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const { id } = await post("runs", { ...given, idempotency_key: keys.get(same) });
    remembered("agent", agent.value);
    location.hash = runLink(id);
  }

  agent.addEventListener("change", checkWorker);
  checkWorker();
  const options = h(
    "div.stack",
    field("Session", session, "Runs with the same session form one conversation."),
    field("Context", context, "A JSON object for tools. No model sees it."),
    field("Cost limit in US dollars", limit),
    h("label.row", isJson, "The request is JSON, for a pipeline's first step"),
  );
  const more = h("details", { open: Boolean(sessionId) }, h("summary", "More options"), options);
  dialog({ title: TITLE, confirm: "Start", send }, field("Agent", agent), warning, field("Request", prompt), more);
}

export function forkDialog(runId, given, from, turns) {
  const turn = h("input", { type: "number", min: 1, step: 1, value: from, required: true });
  const prompt = h("textarea", { rows: 3, placeholder: "Unchanged", dir: "auto" });
  const model = h("input", { value: given.model, spellcheck: "false" });
  const instructions = h("textarea", { rows: 4, placeholder: "Unchanged", dir: "auto" });
  instructions.value = given.instructions;
  // A text box normalises line breaks, so a change is measured against what it first held.
  const before = new Map([prompt, model, instructions].map((box) => [box, box.value]));
  const changed = (box) => (box.value === before.get(box) ? null : box.value);

  async function send() {
    const changes = { prompt: changed(prompt), model: changed(model)?.trim() || null, instructions: changed(instructions) };
    const { id } = await post(`${runPath(runId)}/fork`, { turn: turn.valueAsNumber, ...changes });
    location.hash = runLink(id);
  }

  const text = "A new run keeps the turns before this one, without running their tools again. Tools that it calls from there on run for real.";
  dialog(
    { title: "Fork this run", text, confirm: "Fork", send },
    h("div.pair", field("From turn", turn, turns > 0 && `This run has had ${turns}.`), field("Model", model)),
    field("Request", prompt),
    field("Instructions", instructions),
  );
}
