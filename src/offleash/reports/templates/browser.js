// The rollout browser. Text enters the page only as text nodes, never as markup.
"use strict";

const MOST_PROBLEMS = 500;
const MOST_GROUPS = 100;
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function showProblem(groups) {
  const parts = [element("pre", "prompt", groups[0].prompt)];
  if (groups[0].gold) parts.push(element("p", "about", `Gold: ${groups[0].gold}`));
  for (const group of groups.slice(0, MOST_GROUPS)) {
    parts.push(element("h4", "", `${group.stage ?? group.source}, step ${group.step}`));
    if (group.told) parts.push(element("pre", "prompt", group.told));
    for (const { text, before = [], feedback, outcome, reward, tokens } of group.rollouts) {
      const facts = ` · ${tokens} tokens` + (reward === null ? "" : ` · reward ${+reward.toFixed(3)}`);
      const label = element("small", "", element("b", "", outcome), facts);
      const turns = [...before, [true, text], ...(feedback ? [[false, feedback]] : [])];
      const shown = turns.map(([own, words]) => element("pre", own ? "" : "observed", words));
      parts.push(element("div", `rollout ${outcome}`, label, ...shown));
    }
  }
  if (groups.length > MOST_GROUPS) parts.push(element("p", "about", "Choose a step to see later groups."));
  byId("groups").replaceChildren(...parts);
  byId("groups").scrollTop = 0;
}

function problemButton(groups) {
  const score = ({ rollouts }) => `${rollouts.filter((each) => each.outcome === "correct").length}/${rollouts.length}`;
  const ends = groups.length > 1 ? [groups[0], groups.at(-1)] : groups;
  const graded = groups[0].rollouts.some((each) => each.outcome !== "unknown");
  const button = element("button", "", element("b", "", graded ? ends.map(score).join(" → ") : ""), " ");
  button.append(groups[0].title);
  button.addEventListener("click", () => {
    for (const other of byId("problems").children) other.ariaPressed = String(other === button);
    showProblem(groups);
  });
  return button;
}

function listProblems(all) {
  const words = byId("find").value.toLowerCase();
  const step = byId("step").value;
  const holdsWords = (text) => text.toLowerCase().includes(words);
  const textsOf = ({ text, before = [] }) => [text, ...before.map(([, words]) => words)];
  const problems = new Map();
  for (const group of all) {
    if (group.source !== byId("source").value || (step !== "all" && group.step !== Number(step))) continue;
    if (![group.id, group.prompt, ...group.rollouts.flatMap(textsOf)].some(holdsWords)) continue;
    if (!problems.has(group.id)) problems.set(group.id, []);
    problems.get(group.id).push(group);
  }
  const buttons = [...problems.values()].slice(0, MOST_PROBLEMS).map(problemButton);
  byId("problems").replaceChildren(...buttons);
  if (problems.size > MOST_PROBLEMS) byId("problems").append(element("p", "about", "Narrow the search to see more."));
  if (buttons.length) buttons[0].click();
  else byId("groups").replaceChildren(element("p", "about", "Nothing matches."));
}

function listSteps(all) {
  const steps = new Set(all.filter((group) => group.source === byId("source").value).map((group) => group.step));
  byId("step").replaceChildren(...["all", ...steps].map((step) => new Option(step)));
  listProblems(all);
}

if (byId("rollout-data")) {
  const all = JSON.parse(byId("rollout-data").textContent);
  byId("source").append(...[...new Set(all.map((group) => group.source))].map((source) => new Option(source, source)));
  byId("source").addEventListener("change", () => listSteps(all));
  byId("step").addEventListener("change", () => listProblems(all));
  byId("find").addEventListener("input", () => listProblems(all));
  listSteps(all);
}
