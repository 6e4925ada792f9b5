"use strict";
const $ = id => document.getElementById(id);
const copyOf = id => $(id).content.firstElementChild.cloneNode(true);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

const LONGEST_SIDE = 2048;  // pixels; no model reads more, and a phone's photo has far more
const FRAME_MILLISECONDS = 50;

// A turn is {role, content} and, for the user, `pictures`; for the model, `reasoning` and `note`.
let turns = [];
let pictures = [];  // data URLs, for the message that is being written
let models = [];
let chosenModel = "";
let running = null;  // the AbortController of the reply under way

// The server

async function call(path, body, signal) {
  const headers = {"Content-Type": "application/json", Authorization: `Bearer ${$("key").value}`};
  const method = body ? "POST" : "GET";
  const response = await fetch(path, {method, headers, body: JSON.stringify(body), signal});
  if (response.status === 401) {
    $("lock").hidden = false;
    throw new Error("The API key is missing or wrong. Enter it at the top.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice(event.indexOf("{")));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

function messageOf({role, content, pictures = []}) {
  if (!pictures.length) return {role, content};
  const parts = pictures.map(url => ({type: "image_url", image_url: {url}}));
  return {role, content: [...parts, {type: "text", text: content}]};
}

async function streamReply(history, reply, signal) {
  const system = $("system").value.trim() ? [{role: "system", content: $("system").value}] : [];
  const request = {
    model: $("model").value,
    messages: [...system, ...history].map(messageOf),
    overflow: "trim",
    stream: true,
    stream_options: {continuous_usage_stats: true},
  };
  const response = await call("v1/chat/completions", request, signal);
  let first = null;  // the speed is counted from the first token on
  for await (const {choices: [choice], usage, model} of chunksOf(response)) {
    const tokens = usage.completion_tokens;
    if (tokens) first ??= {tokens, time: performance.now()};
    const rate = first && 1000 * (tokens - first.tokens) / (performance.now() - first.time);
    reply.content += choice.delta.content ?? "";
    reply.reasoning += choice.delta.reasoning_content ?? "";
    reply.note = [
      models.length > 1 && model,
      tokens && `${tokens} token${tokens > 1 ? "s" : ""}`,
      rate > 0 && isFinite(rate) && `${rate.toFixed(1)} tokens/s`,
      choice.finish_reason === "length" && "cut off",
      choice.dropped_messages && `the ${choice.dropped_messages} oldest messages no longer fit`,
    ].filter(Boolean).join(" · ");
  }
}

async function listModels() {
  const {data} = await (await call("v1/models")).json();
  models = data.filter(model => model.capabilities.includes("completion"));
  $("model").replaceChildren(...models.map(({id}) => new Option(id, id, false, id === chosenModel)));
  $("lock").hidden = true;
  $("error").textContent = models.length ? "" : "This server has no model that chats.";
  showControls();
}

// What survives a reload. Pictures would soon fill localStorage, so it is in IndexedDB.

const settled = request => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
const opening = indexedDB.open("pyengine");
opening.onupgradeneeded = () => opening.result.createObjectStore("chats");
const database = settled(opening);
const store = async mode => (await database).transaction("chats", mode).objectStore("chats");

async function save() {
  const chat = {turns, pictures, chosenModel, system: $("system").value};
  const chats = await store("readwrite");
  const saving = settled(chats.put(chat, "current"));
  chats.transaction.commit();
  await saving;
}

async function restore() {
  const chat = await settled((await store("readonly")).get("current"));
  if (!chat) return;
  ({turns, pictures, chosenModel} = chat);
  $("system").value = chat.system;
}

// Showing the conversation. The server's Markdown is the only markup; all else enters as text.

function keepingAtEnd(change) {
  const {scrollHeight, scrollTop, clientHeight} = $("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

async function copy(button, text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {  // over plain HTTP, which is how a phone reaches a device
    const field = create("textarea", {value: text, readOnly: true});
    button.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  button.textContent = "Copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}

function frameCode(block) {
  const frame = copyOf("code");
  const button = frame.querySelector("button");
  frame.querySelector("span").textContent = block.firstChild.className.replace("language-", "");
  button.onclick = () => copy(button, block.textContent.replace(/\n$/, ""));
  block.replaceWith(frame);
  frame.append(block);
}

class ReplyView {
  element = copyOf("reply");
  #reply;
  #answer = this.element.querySelector(".answer");
  #shown = 0;  // characters of the answer
  #rendered = 0;

  constructor(reply) {
    this.#reply = reply;
    this.element.querySelector(".copy").onclick = event => copy(event.target, reply.content);
    this.element.querySelector(".again").onclick = () => running || ask(turns.at(-2), 2);
    this.#answer.classList.add("plain");
    this.draw();
  }

  // New text shows at once, as it is, and waits there for `render`.
  draw() {
    const {content, reasoning, note} = this.#reply;
    const thoughts = this.element.querySelector(".reasoning p");
    thoughts.parentElement.hidden = !reasoning;
    const newThoughts = reasoning.slice(thoughts.textContent.length);
    if (newThoughts) thoughts.append(newThoughts);
    let end = this.#answer;
    while (end.lastElementChild?.matches("p, ul, ol, li, blockquote, figure, pre, pre > code")) {
      end = end.lastElementChild;
    }
    if (content.length > this.#shown) end.append(content.slice(this.#shown));
    this.#shown = content.length;
    this.element.querySelector(".speed").textContent = note;
  }

  async render() {
    const markdown = this.#reply.content;
    if (markdown.length === this.#rendered) return;
    const fresh = create("div");
    try {
      fresh.innerHTML = (await (await call("markdown", {markdown})).json()).html;
    } catch {
      fresh.textContent = markdown;
    }
    fresh.querySelectorAll("pre").forEach(frameCode);
    keepingAtEnd(() => {
      // Blocks that are unchanged stay, with what the user has selected in them.
      const old = [...this.#answer.childNodes];
      const blocks = [...fresh.childNodes];
      let same = 0;
      while (old[same]?.isEqualNode(blocks[same] ?? null)) same++;
      old.slice(same).forEach(block => block.remove());
      this.#answer.append(...blocks.slice(same));
      this.#answer.classList.toggle("plain", !this.#answer.children.length);
      this.#rendered = markdown.length;
      this.#shown = markdown.length;
      this.draw();
    });
  }

  // Rendering takes a core from the model, so it gets no more than a small part of the time.
  async follow(finished) {
    const drawing = setInterval(() => keepingAtEnd(() => this.draw()), FRAME_MILLISECONDS);
    this.element.classList.add("running");
    for (let done = false; !done; ) {
      const began = performance.now();
      await this.render();
      const pause = Math.max(250, 20 * (performance.now() - began));
      done = await Promise.race([finished, new Promise(resolve => setTimeout(resolve, pause))]);
    }
    clearInterval(drawing);
    await this.render();
    keepingAtEnd(() => this.draw());
    this.element.classList.remove("running");
  }
}

function questionView({content, pictures}) {
  const element = create("div", {className: "user", dir: "auto"});
  element.append(...pictures.map(src => create("img", {src, alt: "Your picture"})), content);
  return element;
}

async function showTurns() {
  const views = turns.map(turn => turn.role === "user" ? questionView(turn) : new ReplyView(turn));
  $("log").replaceChildren(...views.map(view => view.element ?? view));
  scrollToEnd();
  for (const view of views.reverse()) await view.render?.();
}

function showControls() {
  const model = models.find(({id}) => id === $("model").value);
  $("attach").hidden = !model?.capabilities.includes("vision");
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("toggle").classList.toggle("set", Boolean($("system").value.trim()));
  $("attached").replaceChildren(...pictures.map((src, index) => {
    const button = create("button", {type: "button", ariaLabel: "Remove the picture"});
    button.append(create("img", {src, alt: ""}));
    button.onclick = () => {
      pictures.splice(index, 1);
      changed();
    };
    return button;
  }));
}

function changed() {
  showControls();
  save();
}

// What the user does

// `replaced` is how many of the last turns give way to this one.
async function ask(question, replaced = 0) {
  const before = turns;
  const history = [...turns.slice(0, turns.length - replaced), question];
  const reply = {role: "assistant", content: "", reasoning: "", note: ""};
  const view = new ReplyView(reply);
  const mine = [...history, reply];
  turns = mine;
  [...$("log").children].slice(history.length - 1).forEach(element => element.remove());
  $("log").append(questionView(question), view.element);
  $("error").textContent = "";
  running = new AbortController();
  changed();
  scrollToEnd();

  let failed = false;
  const streaming = streamReply(history, reply, running.signal).catch(error => {
    failed = error.name !== "AbortError";
    if (failed) $("error").textContent = error.message;
    reply.note = [reply.note, "stopped"].filter(Boolean).join(" · ");
  });
  const saving = setInterval(save, 1000);
  await view.follow(streaming.then(() => true));
  clearInterval(saving);
  running = null;
  if (failed && !reply.content && turns === mine) {  // nothing came of it, so it is taken back
    turns = before;
    if (!replaced) {
      $("draft").value = [question.content, $("draft").value].filter(Boolean).join("\n");
      pictures = [...question.pictures, ...pictures];
    }
    showTurns();
  }
  changed();
}

// Drawing a picture turns it upright, and leaves its place and date behind.
async function addPictures(files) {
  for (const file of files) {
    const bitmap = await createImageBitmap(file).catch(() => {
      throw new Error(`${file.name} is not a picture that this browser can read.`);
    });
    const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
    const width = Math.ceil(scale * bitmap.width);
    const height = Math.ceil(scale * bitmap.height);
    const canvas = create("canvas", {width, height});
    const pen = canvas.getContext("2d");
    pen.fillStyle = "white";
    pen.fillRect(0, 0, width, height);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(bitmap, 0, 0, width, height);
    pictures.push(canvas.toDataURL("image/jpeg", 0.92));
    changed();
  }
}

function takeFiles(event, {files}) {
  if (!files.length || $("attach").hidden) return;
  event.preventDefault();
  addPictures([...files]);
}

$("form").onsubmit = event => {
  event.preventDefault();
  const question = {role: "user", content: $("draft").value, pictures};
  if (running || !(question.content.trim() || pictures.length)) return;
  $("draft").value = "";
  pictures = [];
  ask(question);
};
$("draft").onkeydown = event => {
  const onScreenKeys = matchMedia("(pointer: coarse)").matches;  // which have no Shift+Enter
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !onScreenKeys) {
    event.preventDefault();
    $("form").requestSubmit();
  }
};
window.onpagehide = () => sessionStorage.setItem("draft", $("draft").value);
$("system").oninput = changed;
$("stop").onclick = () => running?.abort();
$("reset").onclick = () => {
  running?.abort();
  turns = [];
  $("error").textContent = "";
  showTurns();
  changed();
  $("draft").focus();
};
$("toggle").onclick = () => {
  $("settings").hidden = !$("settings").hidden;
  $("toggle").ariaExpanded = !$("settings").hidden;
  $("system").focus();
};
$("model").onchange = () => {
  chosenModel = $("model").value;
  changed();
};
$("key").onchange = async () => {
  sessionStorage.setItem("key", $("key").value);
  await listModels();
  if (!running) showTurns();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = event => {
  takeFiles(event, $("files"));
  $("files").value = "";
};
$("draft").onpaste = event => takeFiles(event, event.clipboardData);
document.ondrop = event => takeFiles(event, event.dataTransfer);
document.ondragover = event => event.preventDefault();
window.onunhandledrejection = event => {
  event.preventDefault();
  // A missing key has its own notice.
  $("error").textContent = $("lock").hidden || $("key").value ? event.reason.message : "";
};

$("key").value = sessionStorage.getItem("key") ?? "";
$("draft").value = sessionStorage.getItem("draft") ?? "";
restore().finally(() => {
  showTurns();
  return listModels();
});
