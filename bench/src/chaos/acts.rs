//! Carries out the steps of a round.

use std::collections::BTreeSet;
use std::thread::sleep;

use anyhow::{Context, Result};
use rolecall_lab::{Fault, Instance, eventually, lab};
use serde_json::{Value, json};

use super::script::{Act, Part, Step};

/// A step and its pod. The pods are found before any fault, since the API server may then be frozen.
pub struct Aimed {
    pub step: Step,
    pod: Value,
    /// No other step can end its container first.
    is_alone: bool,
}

/// Leaves out a second fault of the same node, and a kill on a node that may be off.
pub fn aim(instance: &Instance<'_>, steps: &[Step]) -> Result<Vec<Aimed>> {
    let aim = |step: &Step| {
        let part = match step.act {
            Act::PowerCut(part)
            | Act::Partition(part)
            | Act::Kill(part)
            | Act::Freeze(part)
            | Act::Delete(part) => part,
            _ => Part::Master,
        };
        let pod = instance.namespace.get(&format!("pod/{}", find(instance, part, step.choice)?))?;
        Ok(Aimed { step: *step, pod, is_alone: steps.len() == 1 })
    };
    let (mut aimed, mut nodes) = (steps.iter().map(aim).collect::<Result<Vec<_>>>()?, BTreeSet::new());
    aimed.retain(|it| it.step.act.is_planned() || nodes.insert(it.node().to_owned()));
    Ok(aimed)
}

fn find(instance: &Instance<'_>, part: Part, choice: usize) -> Result<String> {
    let (name, master) = (&instance.name, instance.master()?);
    let count = instance.status()?["nodes"].as_array().context("no nodes")?.len();
    Ok(match part {
        Part::Master => instance.pod(master),
        Part::Replica => instance.pod((master + 1 + choice % (count - 1)) % count),
        Part::Sentinel => format!("rfs-{name}-{}", choice % 3),
        Part::Leader => {
            instance.namespace.field(&format!("lease/{name}-rolecall"), "/spec/holderIdentity")?
        }
    })
}

impl Aimed {
    pub fn node(&self) -> &str {
        self.text("/spec/nodeName")
    }

    fn text(&self, pointer: &str) -> &str {
        self.pod.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// Returns once a fault has been undone, or work has been asked for. Scaling leaves the usual number of `pods`, or returns to it.
    pub fn carry_out(&self, instance: &Instance<'_>, round: u64, pods: usize) -> Result<()> {
        let Step { act, after, lasts, choice } = self.step;
        // The other step may have frozen the API server.
        let kubectl = |arguments: String| eventually("kubectl", || instance.namespace.kubectl(&arguments));
        let annotate =
            |it: String| kubectl(format!("annotate --overwrite rf {} rolecall.dev/{it}", instance.name));
        let edit = |redis: Value| eventually("the edit", || instance.change(json!({"redis": redis})));
        let endure = |_fault: Fault| sleep(lasts);
        let missed = |error| if self.is_alone { Err(error) } else { Ok(()) };
        let (uid, container) = (self.text("/metadata/uid"), self.text("/spec/containers/0/name"));
        sleep(after);
        match act {
            Act::PowerCut(_) => Fault::power_off(self.node(), || ()).map(endure),
            Act::Partition(_) => Fault::partition(self.node()).map(endure),
            Act::ApiFreeze => Fault::freeze_api().map(endure),
            Act::Kill(_) => lab(&format!("kill {} {uid} {container}", self.node())).map(drop).or_else(missed),
            Act::Freeze(_) => {
                Fault::freeze_container(self.node(), uid, container).map(endure).or_else(missed)
            }
            Act::Delete(_) => {
                kubectl(format!("delete pod {} --wait=false --ignore-not-found", self.text("/metadata/name")))
                    .map(drop)
            }
            Act::Switchover => annotate("switchover=any".into()).map(drop),
            Act::Rollout => annotate(format!("restart={round}")).map(drop),
            Act::Setting => edit(json!({"customConfig": [format!("slowlog-max-len {round}")]})).map(drop),
            Act::Resize => {
                edit(json!({"resources": {"limits": {"memory": format!("{}Mi", 256 + choice)}}})).map(drop)
            }
            Act::Scale => {
                let count =
                    eventually("the status", || instance.status())?["nodes"].as_array().map_or(0, Vec::len);
                let other = if pods > 2 && choice % 2 == 0 { pods - 1 } else { pods + 1 };
                edit(json!({"replicas": if count == pods { other } else { pods }})).map(drop)
            }
        }
    }
}
