// Says in words what became of a node, from no more than the tree records.

import { counted, score } from "./format.js";
import { isScreenedOut, isStart } from "./tree.js";

export function verdict(node, job) {
  if (isStart(node)) return "";
  if (node.rejected_by) return `Rejected by ${node.rejected_by}.`;
  if (isScreenedOut(node)) {
    const asked = counted(Object.keys(node.scores).length, "score");
    return `Screened out: it was behind its rivals after ${asked}, so no more was asked.`;
  }
  const rivals = node.up.children.filter((each) => each !== node);
  if (node.score === null || !rivals.length) return "";
  const better = rivals.filter((each) => each.score !== null && each.score > node.score);
  const isTied = rivals.some((each) => each.score === node.score);
  const place = `${isTied ? "joint " : ""}${better.length ? ordinal(better.length + 1) : "best"}`;
  const standing = `It scored ${place} of ${rivals.length + 1}`;
  const reason = node.kind === "chosen" ? whyChosen(node, better, job) : whyNot(node, rivals, job);
  return `${standing}${reason}.`;
}

function whyChosen(node, better, job) {
  const passedOver = better.filter((each) => each.kind !== "chosen");
  if (!passedOver.length) return "";
  const rule = otherRule(job);
  if (leadsFurther(node, passedOver) && !job?.vote) {
    const others = "those that scored higher";
    return passedOver.some((each) => each.bestLater !== null)
      ? `, but it led to ${score(node.bestLater)}, which ${others} did not reach`
      : `, and led to ${score(node.bestLater)}; ${others} were not continued${rule}`;
  }
  return rule;
}

function whyNot(node, rivals, job) {
  const winner = rivals.find((each) => each.kind === "chosen");
  if (!winner) return node.up.kind === "pruned" ? ", on a branch that was given up" : "";
  if (winner.score === null || winner.score === node.score) return "";
  const gap = winner.score - node.score;
  if (gap > 0) return `, ${score(gap)} behind the chosen step`;
  if (!leadsFurther(winner, [node])) return `, above the chosen step${otherRule(job)}`;
  const reached = score(winner.bestLater);
  return node.bestLater === null
    ? `, but was not continued, and the chosen step led to ${reached}${otherRule(job)}`
    : `, but it led to ${score(node.bestLater)} and the chosen step to ${reached}`;
}

function leadsFurther(node, others) {
  const reach = (each) => each.bestLater ?? each.score;
  return node.bestLater !== null && others.every((each) => reach(each) < node.bestLater);
}

function otherRule(job) {
  if (job?.vote) return ". The vote decides, and not the score alone";
  if (job?.strategy === "enumerate") return ". Enumerate goes by probability";
  const draws = job?.strategy === "particle" || (job?.strategy === "weave" && job.temperature > 0);
  return draws ? `. This strategy draws at random, at temperature ${job.temperature}` : "";
}

function ordinal(number) {
  const rule = new Intl.PluralRules("en", { type: "ordinal" }).select(number);
  return number + ({ one: "st", two: "nd", few: "rd" }[rule] ?? "th");
}
